"""Finding one network's weights in a checkpoint, whatever the training code wrapped them in."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from sfda._utils.errors import InputError, abbreviate
from sfda.models.auxiliary import AUXILIARY, fit_auxiliary_heads, under
from sfda.models.folder import load_strictly

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]

# Where a checkpoint holds several state dicts, the first of these is taken. As in timm, averaged
# weights come ahead of the last ones.
PREFERRED = (
    *("state_dict_ema", "model_ema", "state_dict"),
    *("model_state_dict", "model_state", "model", "net"),
)
# The old form of weight norm, and the wrappers that leave their name in the keys.
RENAMED = {
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
    r"(?<![^.])(module|_orig_mod)\.": "",
}
DEEPEST = 3


def state_dict_in(content: Any, origin: object) -> Weights:
    """The likeliest of a checkpoint's state dicts."""
    sections = _sections(content, origin)
    return sections[min(sections, key=lambda path: (_rank(path), -len(sections[path])))]


def load_foreign(
    network: nn.Module, content: Any, origin: object, choice: str = "", is_own: bool = False
) -> None:
    """Load strictly, from wherever in the checkpoint this network lies.

    Args:
        network: What to load into.
        content: The checkpoint.
        origin: Its name, for messages.
        choice: The key or attribute that the network lies under, if there are several.
        is_own: Whether the user gave the network's class, whose auxiliary heads then stay.
    """
    weights = _chosen(network, _sections(content, origin), origin, choice)
    own_keys = {_renamed(key): key for key in network.state_dict()}
    weights = {own_keys.get(key, key): tensor for key, tensor in weights.items()}
    weights = fit_auxiliary_heads(network, weights, keep_own=is_own)
    # Old files lack these counters, and nothing reads them.
    own = network.state_dict()
    counters = {key: own[key] for key in own if key.endswith("num_batches_tracked")}
    load_strictly(network, counters | weights, origin)


def _chosen(
    network: nn.Module, sections: Mapping[str, Weights], origin: object, choice: str
) -> Weights:
    places = labelled = _places(network, sections)
    if choice:
        places = [place for place in places if f".{_renamed(choice + '.')}" in f".{place.label}."]
    if not places:
        found = abbreviate(place.label for place in labelled)
        raise InputError(f"{origin} holds no such network under {choice!r}, only under {found}.")
    best = min(_rank(place.path) for place in places)
    place, *tied = (place for place in places if _rank(place.path) == best)
    if tied:
        options = [
            p.prefix[:-1] if p.path == tied[-1].path == place.path else p.label
            for p in (place, *tied)
        ]
        raise InputError(
            f"{origin} holds several such networks: {abbreviate(options)}. "
            f"Choose one, as in {origin}#{options[-1]}"
        )
    unused = [key for key in sections[place.path] if not key.startswith(place.prefix)]
    if others := [other.label for other in places if other != place]:
        log.warning("Taking %s from %s. For %s, add #%s.", place.label, origin, *[others[0]] * 2)
    elif unused and not choice:
        log.warning("Only %s* of %s is used, not %s.", place.prefix, origin, abbreviate(unused))
    return under(place.prefix, sections[place.path])


class _Place(NamedTuple):
    path: str  # Of a state dict in the checkpoint
    prefix: str  # Of the network's keys in that state dict

    @property
    def label(self) -> str:
        return (self.path + self.prefix)[:-1] or "the top level"


def _places(network: nn.Module, sections: Mapping[str, Weights]) -> list[_Place]:
    """Where all of the network's parameters lie or, failing that, the most of them."""
    names = [_renamed(name) for name, _ in network.named_parameters() if not AUXILIARY.match(name)]
    counts = {}
    for path, weights in sections.items():
        prefixes = {key.removesuffix(names[0]) for key in weights if key.endswith(names[0])}
        for prefix in sorted(prefixes | {""}):
            counts[_Place(path, prefix)] = sum(prefix + name in weights for name in names)
    nearest = max(counts, key=lambda place: (counts[place], -_rank(place.path)))
    return [place for place in counts if counts[place] == len(names)] or [nearest]


def _sections(content: Any, origin: object) -> dict[str, Weights]:
    """Each mapping that holds tensors, by a path such as ``model_ema.``."""
    if sections := {path: weights for path, weights in _walk(content, "", 0) if weights}:
        return sections
    raise InputError(
        f"{origin} holds no state dict. Save the network's state_dict(), not the network."
    )


def _walk(content: Any, path: str, depth: int) -> Iterator[tuple[str, Weights]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if isinstance(content, Mapping) and depth <= DEEPEST:
        # torch's AveragedModel counts its updates beside the weights.
        items = [(str(key), value) for key, value in content.items() if key != "n_averaged"]
        yield path, {_renamed(key): value for key, value in items if isinstance(value, Tensor)}
        for key, value in items:
            yield from _walk(value, f"{path}{key}.", depth + 1)


def _rank(path: str) -> int:
    key = path.partition(".")[0]
    return PREFERRED.index(key) if key in PREFERRED else len(PREFERRED)


def _renamed(key: str) -> str:
    for old, new in RENAMED.items():
        key = re.sub(old, new, key)
    return key

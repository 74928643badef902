"""Reading weights out of other people's files, without running anything that is in them."""

import logging
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError, abbreviate
from sfda.models.folder import load_strictly

log = logging.getLogger(__name__)

STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
# The old form of weight norm, and the wrappers that leave their name in the keys.
RENAMED = {
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
    r"^module\.|_orig_mod\.": "",
}


class _Inert:
    """Takes the place of every pickled object that is no tensor and no plain value."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def read_checkpoint(file: Path) -> Any:
    """The content of a safetensors file or of what ``torch.save`` wrote, on the CPU."""
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        # Checkpoints often hold a Namespace or the like beside the weights.
        is_zip = zipfile.is_zipfile(file)
        others = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_zip else []
        with torch.serialization.safe_globals([(_Inert, name) for name in others]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle raises errors of every kind.
        raise InputError(
            f"Cannot read {file}: it is damaged, or holds objects that are not safe to load. "
            "Save the network's state_dict() with torch.save, or as .safetensors."
        ) from error


def state_dict_in(content: Any, origin: object) -> dict[str, Tensor]:
    """The tensors of a state dict, which may lie inside a training checkpoint."""
    inner = (content.get(key) for key in STATE_KEYS) if isinstance(content, Mapping) else ()
    for state in (*inner, content):
        is_filled = isinstance(state, Mapping) and state
        if is_filled and all(isinstance(value, Tensor) for value in state.values()):
            return {_renamed(str(key)): tensor for key, tensor in state.items()}
    raise InputError(
        f"{origin} holds no state dict, neither itself nor under {', '.join(STATE_KEYS)}. "
        "Save the network's state_dict(), not the network."
    )


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def load_foreign(network: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Load strictly, from under whichever attribute a LightningModule kept the network in."""
    own = network.state_dict()
    names = [name for name, _ in network.named_parameters()]
    starts = {key.removesuffix(names[0]) for key in weights if key.endswith(names[0])}
    found = sorted(start for start in starts if all(start + name in weights for name in names))
    if len(found) > 1:
        raise InputError(
            f"{origin} holds several such networks: {abbreviate(start[:-1] for start in found)}. "
            f"Choose one, as in {origin}#{found[-1][:-1]}"
        )
    prefix = found[0] if found else min(starts, key=len, default="")
    # Old files lack these counters, and nothing reads them.
    counters = {key: own[key] for key in own if key.endswith("num_batches_tracked")}
    load_strictly(network, counters | under(prefix, weights), origin)
    if others := [key for key in weights if not key.startswith(prefix)]:
        log.warning("Only %s* of %s is used, not %s.", prefix, origin, abbreviate(others))


def _renamed(key: str) -> str:
    for old, new in RENAMED.items():
        key = re.sub(old, new, key)
    return key

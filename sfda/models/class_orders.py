"""Which class an index stands for. Checkpoints and list files hold indices, and rarely say."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.names_file import read_names_file
from sfda.models.folder import CONFIG, read_config
from sfda.types import UNKNOWN

log = logging.getLogger(__name__)

ClassOrder = Sequence[str] | Mapping[Any, Any] | str | PathLike[str]
"""The names, a mapping between indices and names, a standard order's name, a file of names, a model
folder, or a folder of class folders."""

IMAGENET_ORDERS = ("imagenet", "imagenet_words")


def class_order(order: ClassOrder) -> list[str]:
    """Give the class names that ``order`` stands for.

    >>> class_order("visda")[:3]
    ['aeroplane', 'bicycle', 'bus']
    >>> class_order({"dog": 1, "cat": 0}), class_order({"1": "dog", "0": "cat"})
    (['cat', 'dog'], ['cat', 'dog'])
    """
    if isinstance(order, Mapping):
        return _by_index(order)
    if isinstance(order, set | frozenset):
        raise InputError("A set of class names has no order. Give a list.")
    if not isinstance(order, str | PathLike):
        return [str(name) for name in order]
    if order in standard_orders():
        return standard_orders()[str(order)].split()
    if order in IMAGENET_ORDERS:
        return _imagenet(in_words=order == "imagenet_words")
    if (path := Path(order)).is_dir():
        return _in_folder(path)
    if path.is_file():
        return read_names_file(path)
    raise InputError(
        f"No class order {str(order)!r}: give a list such as '[cat,dog]', a text file with a name "
        f"on each line, a folder, or {', '.join([*standard_orders(), *IMAGENET_ORDERS])}."
    )


def distinct_names(class_names: Sequence[str]) -> list[str]:
    """Check a model's class names, and tell repeated ones apart by their index.

    >>> distinct_names(["crane", "tench", "crane"])
    ['crane (0)', 'tench', 'crane (2)']
    """
    names = [str(name) for name in class_names]
    if len(names) < 2:
        raise InputError(
            f"A classifier needs at least two classes, got {len(names)}. For one sigmoid output, "
            "name the negative class and then the positive."
        )
    if taken := [name for name in names if name.strip().casefold() in (UNKNOWN, "")]:
        raise InputError(
            f"No source class may be called {taken[0]!r}: a prediction says {UNKNOWN!r} for other "
            "classes, and nothing for an unreadable image. Rename it."
        )
    while repeated := {name for name, uses in Counter(names).items() if uses > 1}:
        log.warning(
            "These class names repeat, and get their index: %s.", abbreviate(sorted(repeated))
        )
        names = [f"{name} ({i})" if name in repeated else name for i, name in enumerate(names)]
    return names


def class_indices(wanted: Sequence[str], class_names: Sequence[str]) -> list[int]:
    """The index of each wanted name among a model's classes, by another spelling if that is clear.

    >>> class_indices(["Alarm Clock", "tench"], ["tench, Tinca tinca", "cat", "alarm_clock"])
    [2, 0]
    """
    exact, loose = {name: index for index, name in enumerate(class_names)}, defaultdict(list)
    for index, name in enumerate(class_names):
        loose[_spelling(name)].append(index)
    found = {name: [exact[name]] if name in exact else loose[_spelling(name)] for name in wanted}
    if missing := [name for name, indices in found.items() if len(indices) != 1]:
        near = get_close_matches(missing[0], class_names) or class_names
        raise InputError(
            f"The model has no class {abbreviate(missing)}. It has {abbreviate(near)}."
        )
    return list(dict.fromkeys(index for (index,) in found.values()))


def _spelling(name: str) -> str:
    """The first of a name's synonyms, without letter case or the kind of gap between its words."""
    return re.sub(r"(?<=\w)[\s_-]+", " ", name.partition(", ")[0].casefold())


def _by_index(mapping: Mapping[Any, Any]) -> list[str]:
    """Read ``id2label`` or ``class_to_idx``. Where both sides are numbers, integers are indices."""
    pairs = list(mapping.items())
    readings = [pairs, [(index, name) for name, index in pairs]]
    for reading in sorted(readings, key=lambda r: any(isinstance(index, str) for index, _ in r)):
        names = {str(index): str(name) for index, name in reading}
        if set(names) == {str(index) for index in range(len(pairs))}:
            return [names[str(index)] for index in range(len(pairs))]
    raise InputError(
        f"A mapping of {len(pairs)} classes needs the indices 0 to {len(pairs) - 1} as its keys or "
        f"as its values, got {abbreviate(pairs, 3)}."
    )


def _in_folder(folder: Path) -> list[str]:
    """A model folder's classes, or the class folders in the order that ImageFolder gives them."""
    if (folder / CONFIG).is_file() or (folder / "model" / CONFIG).is_file():
        return read_config(folder).get("class_names", [])
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")


@cache
def standard_orders() -> dict[str, str]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def _imagenet(in_words: bool) -> list[str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    synsets = info.label_names()
    if not in_words:
        return list(synsets)
    words = {synset: info.label_name_to_description(synset).split(",")[0] for synset in synsets}
    uses = Counter(words.values())  # A crane is a bird and a machine.
    return [word if uses[word] == 1 else f"{word} ({synset})" for synset, word in words.items()]

"""Which class an index stands for. Checkpoints and list files hold indices, and rarely say."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from os import PathLike
from pathlib import Path

import yaml

from sfda._utils.errors import InputError
from sfda._utils.files import read_lines
from sfda.models.folder import read_config

ClassOrder = Sequence[str] | str | PathLike[str]
"""The names, a standard order's name, a text file with a name on each line, or a model folder."""

IMAGENET_ORDERS = ("imagenet", "imagenet_words")


def class_order(order: ClassOrder) -> list[str]:
    """Give the class names that ``order`` stands for.

    >>> class_order("visda")[:3]
    ['aeroplane', 'bicycle', 'bus']
    """
    if not isinstance(order, str | PathLike):
        return [str(name) for name in order]
    if order in standard_orders():
        return standard_orders()[str(order)].split()
    if order in IMAGENET_ORDERS:
        return _imagenet(in_words=order == "imagenet_words")
    if (path := Path(order)).is_dir():
        return read_config(path).get("class_names", [])
    if path.is_file():
        return [line.strip() for line in read_lines(path) if line.strip()]
    raise InputError(
        f"No class order {str(order)!r}: give a list such as '[cat,dog]', a text file with a name "
        f"on each line, a model folder, or {', '.join([*standard_orders(), *IMAGENET_ORDERS])}."
    )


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

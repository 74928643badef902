"""Pickling layers with a parametrisation, such as weight norm, which torch refuses to do."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize


def allow_pickling(network: nn.Module) -> None:
    """Teach each parametrised layer's class, which torch made for it alone, to be pickled."""
    for layer in filter(parametrize.is_parametrized, network.modules()):
        type(layer).__reduce__ = _reduce  # type: ignore[assignment,method-assign]


def _reduce(layer: Any) -> tuple[Any, ...]:
    kind = parametrize.type_before_parametrizations(layer)
    # Weight norm adds a local function that renames the keys of old checkpoints.
    state = vars(layer) | {"_load_state_dict_pre_hooks": OrderedDict()}
    return _blank, (kind, list(layer.parametrizations)), state


def _blank(kind: type[nn.Module], names: list[str]) -> nn.Module:
    """A layer of the parametrised class, for the pickled attributes to fill."""
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    for name in names:
        layer.register_buffer(name, torch.empty(0))
        parametrize.register_parametrization(layer, name, nn.Identity())
    return layer

"""What a model folder of format 1 did not record, found from its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda.models.architecture import CUSTOM, Architecture
from sfda.models.auxiliary import AUXILIARY, under
from sfda.models.heads import LinearSplit
from sfda.models.libraries import TRANSFORMING_INPUT


def stored_architecture(
    config: dict[str, Any], weights: Mapping[str, Tensor], network: nn.Module | None
) -> Architecture:
    """Read the architecture of a folder of any format."""
    architecture = Architecture.from_config(config)
    if architecture.backbone in TRANSFORMING_INPUT and "transform_input" not in config:
        return replace(architecture, transform_input=_was_pretrained(architecture, weights))
    if architecture.backbone == CUSTOM and architecture.split is None and network is not None:
        return replace(architecture, split=_split(network, under("backbone.", weights)))
    return architecture


def _was_pretrained(architecture: Architecture, weights: Mapping[str, Tensor]) -> bool:
    """Source training never runs the auxiliary heads, so untrained ones keep variance 1."""
    if not (architecture.bottleneck or architecture.weight_norm):
        return False  # It was wrapped, and proved equal to the network without the option.
    variances = [weights[k] for k in weights if AUXILIARY.match(k) and k.endswith("running_var")]
    return not variances or any((variance != 1).any() for variance in variances)


def _split(network: nn.Module, backbone: Mapping[str, Tensor]) -> LinearSplit:
    """The head was one linear layer: the one whose weights the backbone lacks."""
    is_last = any(name in backbone for name, _ in network.named_parameters())
    stored = backbone if is_last else under("network.", backbone)
    for name, layer in reversed(list(network.named_modules())):
        if isinstance(layer, nn.Linear) and not under(f"{name}.", stored):
            return LinearSplit(layer.out_features, [name], [1.0], is_last)
    raise InputError(f"{type(network).__name__} is not the network that was saved.")

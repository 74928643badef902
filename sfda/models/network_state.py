"""A model's weights under the keys of the network that it came from."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda._utils.randomness import seeded
from sfda.models.architecture import CUSTOM, SMALL_CNN
from sfda.models.auxiliary import fit_auxiliary_heads
from sfda.models.folder import load_strictly
from sfda.models.heads import LinearSplit, unwrapped
from sfda.models.probing import random_images, reproduces
from sfda.models.source_model import SOURCE_STATISTICS, SourceModel

OWN_SHARE = "own_share"  # Only sfda's batch-norm layers have this buffer.


class NetworkState(NamedTuple):
    weights: dict[str, Tensor]
    network: str  # What they load into
    left_out: list[str]  # What makes that network's outputs differ from the model's


@torch.no_grad()
def network_state(model: SourceModel) -> NetworkState:
    """Give the state dict that loads strictly into the user's own network."""
    model, left_out = deepcopy(model).cpu(), []
    for layer in model.modules():
        if (share := getattr(layer, OWN_SHARE, None)) is not None:
            setattr(layer, OWN_SHARE, None)
            left_out += [
                "the first norm layer's mixing-in of each image's own statistics (weight "
                f"{share:.2g}), which no plain layer can do. The logits differ. ONNX keeps it."
            ] * bool(share)
    architecture = model.architecture
    if architecture.new_classes:
        split = architecture.split
        is_one_layer = not isinstance(split, LinearSplit) or (split.is_last and split.outputs > 1)
        if architecture.chosen_classes is not None or not is_one_layer:
            raise InputError("This network has no place for the added classes. Export it as ONNX.")
        left_out.append(f"nothing, but with its added classes it has {model.num_classes} outputs.")
    model.head, model.full_head = model.head_for_all_classes(), None
    if architecture.chosen_classes is not None:
        left_out.append(
            f"the choice of {model.num_classes} classes: the network keeps all "
            f"{architecture.all_classes} outputs. Read the columns {architecture.chosen_classes}."
        )
    name = "your own network" if architecture.backbone == CUSTOM else architecture.backbone
    if architecture.split is not None:
        head: Any = model.head
        weights = architecture.split.network_state(model.backbone, head)
    elif architecture.backbone == SMALL_CNN or (weights := _as_library_network(model)) == {}:
        for statistic in SOURCE_STATISTICS:
            setattr(model, statistic, None)
        weights, name = model.state_dict(), f"a SourceModel of {architecture.backbone}"
    for key, tensor in weights.items():  # In place: the dict also carries the layers' versions.
        weights[key] = tensor.clone(memory_format=torch.contiguous_format)
    return NetworkState(weights, name, left_out)


def _as_library_network(model: SourceModel) -> dict[str, Tensor]:
    """Merge the bottleneck and the head, both affine, into the library's own classifier.

    Empty if that classifier has another form, as LeViT's has.
    """
    top = deepcopy(nn.Sequential(model.bottleneck, model.head)).double()
    basis = torch.eye(model.embedding_dim, dtype=torch.double)
    bias = top(torch.zeros_like(basis[:1]))[0]
    merged = {"weight": (top(basis) - bias).T.float(), "bias": bias.float()}
    with seeded(0):
        network = model.architecture.network(len(bias), model.preprocessing.image_size)
    weights = fit_auxiliary_heads(network, unwrapped(model.backbone).state_dict(), keep_own=True)
    try:
        for key, own in network.state_dict().items():
            if key not in weights:
                weights[key] = merged[key.rpartition(".")[2]].reshape(own.shape)
        load_strictly(network, weights, "the model")
    except KeyError, RuntimeError, InputError:
        return {}
    inputs = random_images(3, model.preprocessing.shape)
    expected = model.head(model.bottleneck(model.backbone(inputs.clone())))
    return network.state_dict() if reproduces(lambda x: [network(x)], inputs, [expected]) else {}

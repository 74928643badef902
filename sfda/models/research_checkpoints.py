"""The source checkpoints of SHOT, of GLC and LEAD, and of PLAnalysis, COMET and GMM.

All hold the same network under other keys: a ResNet, a bottleneck with BatchNorm, and a
weight-normalised head, trained on 224-pixel crops of images squeezed to 256.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from sfda._utils.errors import InputError
from sfda.models.architecture import Architecture
from sfda.models.auxiliary import under
from sfda.models.state_dicts import state_dict_in
from sfda.models.weights import read_checkpoint

SHOT_FILES = ("source_F.pt", "source_B.pt", "source_C.pt")
GLC_PREFIXES = ("backbone_layer.", "feat_embed_layer.", "class_layer.")
COMET_KEYS = ("backbone_state_dict", "feature_extractor_state_dict", "classifier_state_dict")

# By the blocks in the third stage, and whether a block has three convolutions.
RESNETS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}


class Parts(NamedTuple):
    backbone: dict[str, Tensor]
    bottleneck: dict[str, Tensor]
    head: dict[str, Tensor]
    prototypes: Tensor | None = None

    def weights(self) -> dict[str, Tensor]:
        """All three, under the keys of a SourceModel."""
        starts = {"bottleneck": "bottleneck.0", "bn": "bottleneck.1", "fc": "head"}
        weights = {f"backbone.{key}": tensor for key, tensor in self.backbone.items()}
        for key, tensor in (self.bottleneck | self.head).items():
            start, _, rest = key.partition(".")
            weights[f"{starts.get(start, start)}.{rest}"] = tensor
        return weights

    def architecture(self, origin: Path) -> tuple[Architecture, int]:
        """The network that the shapes imply, and its number of classes."""
        blocks = {key.partition(".")[0] for key in under("layer3.", self.backbone)}
        depth = RESNETS.get((len(blocks), "layer1.0.conv3.weight" in self.backbone))
        if not (depth and "bottleneck.bias" in self.bottleneck and "fc.bias" in self.head):
            raise InputError(f"{origin} does not hold a ResNet, a bottleneck and a classifier fc.")
        width, is_normed = len(self.bottleneck["bottleneck.bias"]), "fc.weight" not in self.head
        architecture = Architecture(f"resnet{depth}.tv_in1k", width, is_normed)
        return architecture, len(self.head["fc.bias"])


def read_shot(folder: Path) -> Parts:
    files = [folder / name for name in SHOT_FILES]
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"A SHOT model is three files, and {folder} lacks {missing[0]}.")
    backbone, bottleneck, head = (state_dict_in(read_checkpoint(file), file) for file in files)
    return Parts(backbone, bottleneck, head)


def parts_in(content: Any, origin: Path) -> Parts | None:
    """Recognise the two layouts that are one file."""
    if isinstance(content, Mapping) and all(key in content for key in COMET_KEYS):
        backbone, bottleneck, head = (state_dict_in(content[key], origin) for key in COMET_KEYS)
        return Parts(backbone, bottleneck, head, content.get("class_prototypes"))
    weights = state_dict_in(content, origin)
    if all(key.startswith(GLC_PREFIXES) for key in weights):
        backbone, bottleneck, head = (under(prefix, weights) for prefix in GLC_PREFIXES)
        return Parts(backbone, bottleneck, head)
    return None

"""Taking a model away: as the weights of the user's own network, or as ONNX."""

import json
import warnings
from dataclasses import asdict, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda._utils.files import atomic_write
from sfda.adapter import Adapter
from sfda.models import SourceModel
from sfda.models.copying import private_copy
from sfda.models.network_state import network_state
from sfda.models.probing import random_images
from sfda.predictors import EntropyPredictor, EntropySplitPredictor, Predictor
from sfda.types import Outputs

FORMAT = 2  # Of the ONNX file's metadata. Format 1 had square images only.
WEIGHT_SUFFIXES = (".pt", ".pth", ".safetensors")
# Other predictors read memories, which can hold a vector for each image.
EXPORTABLE = (EntropyPredictor, EntropySplitPredictor)
DECISION = ("labels", "confidence", "unknown_score")
MOST_BYTES = 2 * 10**9  # Of one protocol buffer.


class Exported(NamedTuple):
    input: str
    outputs: list[str]
    left_out: list[str]


def export_weights(adapted: Adapter | SourceModel, file: str | PathLike[str]) -> Exported:
    """Write the state dict of the network that was wrapped or imported, under its own keys.

    Args:
        adapted: The model, or an adapter that holds it.
        file: Ends in .pt or .pth for ``torch.load``, or in .safetensors.
    """
    if (suffix := Path(file).suffix.lower()) not in WEIGHT_SUFFIXES:
        raise InputError(f"The file's name must end in {' or '.join(WEIGHT_SUFFIXES)}, got {file}.")
    model, predictor = _plain(adapted) if isinstance(adapted, Adapter) else (adapted, None)
    weights, network, left_out = network_state(model)
    with atomic_write(Path(file)) as opened:
        if suffix == ".safetensors":
            opened.write(safetensors.torch.save(weights, metadata={"format": "pt"}))
        else:
            torch.save(weights, opened)
    left_out += _decision(model, predictor) if predictor else []
    return Exported(str(model.preprocessing), [f"those of {network}"], left_out)


class _Deployed(nn.Module):
    def __init__(self, model: SourceModel, predictor: Predictor) -> None:
        super().__init__()
        self.model = private_copy(model)
        decides = isinstance(predictor, EXPORTABLE) and not predictor.memories()
        self.predictor = private_copy(predictor) if decides else None

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, features, embeddings = self.model(images)
        if self.predictor is None:
            return logits, features
        answer = self.predictor(replace(Outputs.of(logits, features), embeddings=embeddings))
        return logits, features, *(getattr(answer, name) for name in DECISION)


def export_onnx(adapter: Adapter, file: str | PathLike[str]) -> Exported:
    """Write the frozen model, once onnxruntime has given the same outputs as PyTorch.

    The graph normalises [0, 1] images of the model's size, in batches of any size. It holds the
    unknown decision if that is a threshold on the entropy, and nothing about any image.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("Export needs more packages: pip install 'sfda[onnx]'.")
    model, predictor = _plain(adapter)
    deployed = _Deployed(model, predictor).eval()
    if (size := model.preprocessing.image_size) is None:
        raise InputError(
            "The model states no input size, and the graph needs one: give image_size."
        )
    if sum(tensor.nbytes for tensor in deployed.state_dict().values()) > MOST_BYTES:
        raise InputError("The weights are over 2 GB, which one ONNX file cannot hold.")
    names = ["logits", "features", *(() if deployed.predictor is None else DECISION)]
    images = random_images(3, size, count=5)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                deployed,
                (images[:2],),
                input_names=["images"],
                output_names=names,
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot export this network: {cause}") from error
    assert program is not None
    program.model.metadata_props.update(
        format=str(FORMAT),
        class_names=json.dumps(model.class_names),
        preprocessing=json.dumps(asdict(model.preprocessing)),
    )
    _strip(program.model.graph)
    content = program.model_proto.SerializeToString()
    _check(content, deployed, names, images)
    with atomic_write(Path(file)) as opened:
        opened.write(content)

    left_out = [f"resizing. First {model.preprocessing.describe_resizing()}, antialiased."]
    left_out += _decision(model, predictor) if deployed.predictor is None else []
    shape = "(batch, 3, {}, {})".format(*model.preprocessing.shape)
    return Exported(f"images, float32 RGB in [0, 1], {shape}", names, left_out)


def _strip(graph: Any) -> None:
    """Drop stack traces, which hold this machine's paths, and the names and notes that add size."""
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.name = None
        for part in (node, *node.outputs):
            part.metadata_props.clear()


def _plain(adapter: Adapter) -> tuple[SourceModel, Predictor]:
    return adapter.predictor.for_model_folder(adapter.model)


def _decision(model: SourceModel, predictor: Predictor) -> list[str]:
    """Say what decides between a class and unknown, for a file that lacks it."""
    if type(predictor) in EXPORTABLE:
        limit: Any = predictor.threshold if predictor.threshold is not None else predictor.boundary
        rule = f"the softmax's entropy over log({model.num_classes}) is above {limit:.4g}"
        return [f"the unknown decision. Say unknown where {rule}."] if limit < 1 else []
    return [
        f"the class and the unknown decision of {type(predictor).__name__}. "
        "The largest logit can be a worse answer than its own."
    ]


@torch.no_grad()
def _check(content: bytes, deployed: nn.Module, names: list[str], images: Tensor) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (images[:1], images[2:]):
        outputs = session.run(names, {"images": batch.numpy()})
        for name, found, expected in zip(names, outputs, deployed(batch), strict=True):
            # Not the labels: on noise, rounding may tip a near tie.
            tolerance = 1e-3 * max(1, expected.abs().max()) if name != "labels" else torch.inf
            gap = (torch.from_numpy(found) - expected).abs().max()
            if found.shape != expected.shape or not gap <= tolerance:
                raise InputError(f"Not written: onnxruntime's {name} are off by {gap:.3g}.")

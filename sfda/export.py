"""Taking a model away as ONNX."""

import json
import warnings
from dataclasses import asdict, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda._utils.files import atomic_write
from sfda.adapter import Adapter
from sfda.models import Preprocessing
from sfda.models.splitting import private_copy
from sfda.predictors import EntropyPredictor, EntropySplitPredictor, EvidencePredictor
from sfda.types import Outputs, Prediction

FORMAT = 1
EXPORTABLE = (EntropyPredictor, EntropySplitPredictor, EvidencePredictor)
MOST_BYTES = 2 * 10**9  # Of one protocol buffer.


class Exported(NamedTuple):
    input: str
    outputs: list[str]
    left_out: list[str]


class _Deployed(nn.Module):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.model = private_copy(adapter.model)
        self.decides = isinstance(adapter.predictor, EXPORTABLE)
        # Copied together, so that the predictor reads the copies of its memories.
        rule = [adapter.predictor, *adapter.predictor.memories()] if self.decides else []
        self.rule = private_copy(nn.ModuleList(rule))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, features, embeddings = self.model(images)
        outputs = replace(Outputs.of(logits, features), embeddings=embeddings)
        answer = self.rule.get_submodule("0")(outputs) if self.decides else ()
        return logits, features, *answer


def export_onnx(adapter: Adapter, file: str | PathLike[str]) -> Exported:
    """Write the frozen model, once onnxruntime has given the same outputs as PyTorch.

    The graph normalises [0, 1] images of the model's size, in batches of any size. It holds the
    unknown decision if that is a threshold on the entropy, or the default method's.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("Export needs more packages: pip install 'sfda[onnx]'.")
    model, deployed = adapter.model, _Deployed(adapter).eval()
    if (size := model.preprocessing.image_size) is None:
        raise InputError(
            "The model states no input size, and the graph needs one: give image_size."
        )
    if sum(tensor.nbytes for tensor in deployed.state_dict().values()) > MOST_BYTES:
        raise InputError("The weights are over 2 GB, which one ONNX file cannot hold.")
    names = ["logits", "features", *(Prediction._fields if deployed.decides else ())]
    images = torch.rand(5, 3, size, size, generator=torch.Generator().manual_seed(0))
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
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    content = program.model_proto.SerializeToString()
    _check(content, deployed, names, images)
    with atomic_write(Path(file)) as opened:
        opened.write(content)

    left_out = [_resizing(model.preprocessing)]
    if not deployed.decides:
        kind = type(adapter.predictor).__name__
        left_out.append(
            f"the class and the unknown decision of {kind}. Use Adapter.load for those."
        )
    return Exported(f"images, float32 RGB in [0, 1], (batch, 3, {size}, {size})", names, left_out)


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


def _resizing(preprocessing: Preprocessing) -> str:
    side, size = preprocessing.side, preprocessing.image_size
    what = f"the shorter side to {side}" if preprocessing.keep_aspect else f"to {side}×{side}"
    how = f"{preprocessing.interpolation}, antialiased"
    crop = f", and take the central {size}×{size}" * (preprocessing.keep_aspect or side != size)
    return f"resizing. Resize {what} ({how}){crop}."

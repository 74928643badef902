"""Reading what ``auto`` stored in format 1, when it had one view, no guide and other components.

Its configs, model folders, states and checkpoints are all brought up to date here.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda.memory import LabelPropagation, Reservoir
from sfda.models.norm import BatchNorm
from sfda.predictors import PropagationPredictor

OLD_PREDICTOR, OLD_THRESHOLD = "EvidencePredictor", 0.38
RESERVOIR = "memories.reservoir."


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """A config with today's components in place of the earlier ones, if it names those."""
    model = stored.get("model")
    predictor = model.get("predictor") if isinstance(model, dict) else None
    if not isinstance(predictor, dict):
        predictor = {"class_path": predictor}
    if not (model and str(predictor.get("class_path")).rpartition(".")[2] == OLD_PREDICTOR):
        return stored
    threshold = _threshold(predictor.get("init_args", {}).get("threshold", OLD_THRESHOLD))
    changes: dict[str, Any] = {
        "predictor": {
            "class_path": f"sfda.predictors.{PropagationPredictor.__name__}",
            "init_args": {"threshold": threshold},
        },
        "memories": model.get("memories", {})
        | {"evidence": {"class_path": f"sfda.memory.{LabelPropagation.__name__}"}},
        "guide": None,
    }
    if model.get("threshold") is not None:
        changes["threshold"] = _threshold(model["threshold"])
    if model.get("norm") == "tapered":  # The reservoir's views now follow the stream's statistics.
        changes["norm"] = "frozen"
    return stored | {"model": model | changes}


def is_old_folder(components: Mapping[str, Any]) -> bool:
    return components.get("predictor", {}).get("class") == OLD_PREDICTOR


def auto_options(components: Mapping[str, Any]) -> dict[str, Any]:
    """The Adapter options for a model folder's components."""
    reservoir = Reservoir(**components[RESERVOIR[:-1]]["arguments"], target_statistics=False)
    memories = {"reservoir": reservoir, "evidence": LabelPropagation()}
    return {"predictor": PropagationPredictor(), "memories": memories, "guide": None}


def _reservoir_state(reservoir: Reservoir, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of ``reservoir`` with the stored samples, the same for each of its views."""
    if reservoir.guide.name:
        raise InputError("This state is of a run without a guide. Load it with guide=None.")
    state = {key: values.clone() for key, values in reservoir.state_dict().items()}
    seen = int(stored["_extra_state"][0])
    size = min(seen, len(stored["logits"]), reservoir.rows)
    logits, classes = stored["logits"].topk(state["logits"].shape[2])
    for key, values in {
        "logits": logits,
        "classes": classes,
        "embeddings": stored["embeddings"],
    }.items():
        state[key][:size] = values[:size, None]
    return state | {"_extra_state": torch.tensor([seen, size, 0])}


def folder_state(
    reservoir: Reservoir, memories: Mapping[str, Tensor], components: Mapping[str, Any]
) -> dict[str, Tensor]:
    """A model folder's samples, labelled with its answers, so that propagation gives those."""
    state = _reservoir_state(reservoir, _below("reservoir.", memories))
    answers = _answers(memories, **components["predictor"]["arguments"])
    state["labels"][: len(answers)] = answers
    return state


def _answers(stored: Mapping[str, Tensor], threshold: float, calm: float) -> Tensor:
    """The class, or K for unknown, that a model folder's solved graph gave each of its samples."""
    size = int(stored["evidence.graph._extra_state"][0])
    support = (stored["evidence.support"][:size] / stored["evidence.full_support"]).clamp(min=1e-12)
    evidence, sureness, doubt = support[:, :-1], support[:, -1], stored["evidence.mean_doubt"]
    trust = calm**4 / (calm**4 + doubt**4 + 1e-12)
    ramps = torch.stack([stored["evidence.explained"] - 0.75, doubt - 0.25]) / 0.2
    closed = ramps.clamp(0, 1).prod()
    own = stored["reservoir.logits"][:size].softmax(dim=1)
    classes = (evidence / evidence.sum(dim=1, keepdim=True)).lerp(own, trust).argmax(dim=1)
    known = evidence.amax(dim=1).clamp(max=1) * sureness.clamp(max=1) ** 2
    scores = 1 - known ** ((1 - trust / 2) * (1 - closed) / 3)
    return classes.masked_fill(scores > threshold, own.shape[1])


def adapter_state(adapter: nn.Module, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Move the stream's statistics from the student to its copy, and restore the source's."""
    if f"{RESERVOIR}stamps" not in stored or RESERVOIR + "places" not in adapter.state_dict():
        return stored
    state = adapter.state_dict()
    for key in state:
        state[key] = stored.get(re.sub(r"memories\.\w+\.network\.", "model.", key), state[key])
    old = _below(RESERVOIR, stored)
    reservoir: Any = adapter.get_submodule(RESERVOIR[:-1])
    state |= {RESERVOIR + key: values for key, values in _reservoir_state(reservoir, old).items()}
    if "normalization.source" in stored and reservoir.target is not None:
        named = adapter.get_submodule("model").named_modules(prefix="model")
        layers = {name: x for name, x in named if isinstance(x, BatchNorm) and x.spatial}
        moments = stored["normalization.source"].split(
            [len(x.running_mean) for x in layers.values()], dim=1
        )
        for name, (mean, var) in zip(layers, moments, strict=True):
            state |= {f"{name}.running_mean": mean, f"{name}.running_var": var}
        state["memories.target_statistics.normalization._extra_state"] = old["_extra_state"][:1]
    return state


def _below(prefix: str, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}


def _threshold(stored: float) -> float:
    """The same place on today's scale of unknown scores: the ends and the defaults correspond."""
    today = [0, PropagationPredictor().threshold, 1]
    return round(float(np.interp(float(stored), [0, OLD_THRESHOLD, 1], today)), 6)

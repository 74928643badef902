"""A predictor and its memories in a model folder."""

import inspect
import logging
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

import sfda.memory
import sfda.predictors
from sfda._utils.errors import InputError
from sfda.component import Component, Memory, components_in
from sfda.engine import migration
from sfda.models import SourceModel
from sfda.models.folder import (
    load_strictly,
    read_config,
    read_weights,
    reading_config,
    write_folder,
)
from sfda.predictors import Predictor

log = logging.getLogger(__name__)


def save_with_predictor(
    folder: Path,
    model: SourceModel,
    predictor: Predictor,
    memories: Mapping[str, Memory],
    overwrite: bool,
) -> None:
    model, predictor = predictor.for_model_folder(model)
    parts = deepcopy(_parts(predictor, memories))
    for part in parts.values():
        for dropped in filter(None, (inner.forget_images() for inner in components_in(part))):
            log.warning("A model folder holds nothing per image, so it leaves out %s.", dropped)
    config = {**model.config(), "components": {name: describe(parts[name]) for name in parts}}
    write_folder(folder, config, {"model": model, **parts}, overwrite)


def stored_options(folder: Path, predictor: Predictor | None = None) -> dict[str, Any] | None:
    """The Adapter options that rebuild the stored predictor, still without its state.

    None if the folder holds no predictor, or one of another class than the given ``predictor``.
    """
    with reading_config(folder):
        stored = dict(read_config(folder).get("components", {}))
        if _is_format_1_auto(folder) and not predictor:
            log.warning(
                "%s holds embeddings of target images, from which they can be recovered. Saving or "
                "exporting it again leaves them out.",
                folder,
            )
            return migration.auto_options(stored)
        description = stored.pop("predictor", None)
        if description is None or (
            predictor and describe(predictor)["class"] != description["class"]
        ):
            return None
        memories = {name.removeprefix("memories."): rebuild(stored[name]) for name in stored}
        return {"predictor": predictor or rebuild(description), "memories": memories}


def load_state(folder: Path, predictor: Predictor, memories: Mapping[str, Memory]) -> None:
    if _is_format_1_auto(folder):
        reservoir: Any = memories["reservoir"]
        stored = read_weights(folder, "memories")
        with reading_config(folder):
            state = migration.folder_state(reservoir, stored, read_config(folder)["components"])
        load_strictly(reservoir, state, folder)
        return
    for name, part in _parts(predictor, memories).items():
        load_strictly(part, read_weights(folder, name), folder)


def describe(component: Component) -> dict[str, Any]:
    """The class and, if it is one of ours, the constructor call that repeats it."""
    kind = type(component)
    if _ours(kind.__name__) is not kind:
        return {"class": f"{kind.__module__}.{kind.__qualname__}"}
    parameters = inspect.signature(kind).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {"class": kind.__name__, "arguments": {name: getattr(component, name) for name in names}}


def rebuild(description: Mapping[str, Any]) -> Any:
    # Only our own classes: a folder from someone else must not decide what is imported.
    kind = _ours(description["class"])
    if not (isinstance(kind, type) and issubclass(kind, Component)):
        raise InputError(
            f"The model was saved with {description['class']}, which a folder cannot import. "
            "Pass it as the `predictor` option."
        )
    return kind(**description["arguments"])


def _is_format_1_auto(folder: Path) -> bool:
    return migration.is_old_folder(read_config(folder).get("components", {}))


def _ours(name: str) -> type[nn.Module] | None:
    homes = (home for home in (sfda.predictors, sfda.memory) if name in home.__all__)
    return next((getattr(home, name) for home in homes), None)


def _parts(predictor: Predictor, memories: Mapping[str, Memory]) -> dict[str, Component]:
    read = predictor.memories()
    named = {f"memories.{name}": memory for name, memory in memories.items() if memory in read}
    return {"predictor": predictor, **named}

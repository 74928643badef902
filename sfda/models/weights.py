"""Reading other people's files of weights, without running anything that is in them."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import safetensors.torch
import torch

from sfda._utils.errors import InputError

SAVE_WEIGHTS = "Save the network's state_dict() with torch.save, or as .safetensors."

# All that a pickle may call, apart from the storages that torch.load resolves itself.
CALLABLES: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
}


def read_checkpoint(file: Path) -> Any:
    """The content of a safetensors file or of what ``torch.save`` wrote, on the CPU."""
    try:
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load(file.read_bytes())
        if program := _program_kind(file):
            raise InputError(f"{file} is {program}, which cannot be adapted. {SAVE_WEIGHTS}")
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # Settings or scores of some other class lie beside them.
            return torch.load(file, "cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    except InputError, FileNotFoundError, PermissionError, MemoryError:
        raise
    except Exception as error:  # A damaged pickle raises errors of every kind.
        raise InputError(
            f"Cannot read {file}: it is damaged, or not a PyTorch file. {SAVE_WEIGHTS}"
        ) from error


def _program_kind(file: Path) -> str | None:
    if file.suffix.lower() == ".onnx":
        return "an ONNX graph"
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in names:
            return "a TorchScript program"
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "a program of torch.export"
    return None


class _Inert(dict[Any, Any]):
    """Takes the place of any other pickled class or function, and keeps only a mapping's items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def _ignore(self, *_: Any) -> None: ...

    __call__ = __setstate__ = append = extend = add = _ignore


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing. It hands out new objects, since a pickle can set attributes on them."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) in CALLABLES:
            return lambda *args: CALLABLES[module, name](*args)
        return type("Inert", (_Inert,), {})

    def load(self) -> Any:
        # For a whole module in the old format, torch would compare its source and write a patch.
        if storage := getattr(self, "persistent_load", None):
            self.persistent_load = lambda key: (  # type: ignore[method-assign]
                storage(key) if key[0] == "storage" else self.find_class("", "")
            )
        return super().load()


def _load_inertly(file: IO[bytes], **options: Any) -> Any:
    return _InertUnpickler(file, **options).load()


_INERT_PICKLE = SimpleNamespace(__name__="inert", Unpickler=_InertUnpickler, load=_load_inertly)

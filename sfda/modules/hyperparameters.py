"""Options as the plain data of a YAML config, which loggers and checkpoints can hold."""

import inspect
from collections.abc import Mapping
from functools import partial
from os import PathLike, fspath
from typing import Any

NOT_STORED = "<not stored>"


def as_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """Describe each option. One that no config can name, such as a lambda, is ``NOT_STORED``.

    >>> import torch
    >>> as_config({"optimizer": partial(torch.optim.Adam, eps=0.1), "lr_scheduler": lambda o: o})
    {'optimizer': {'class_path': 'torch.optim.adam.Adam', 'init_args': {'eps': 0.1}}, \
'lr_scheduler': '<not stored>'}
    """
    config = {}
    for name, value in options.items():
        try:
            config[name] = _describe(value)
        except AttributeError, TypeError, ValueError:
            config[name] = NOT_STORED
    return config


def _describe(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, Mapping):
        return {key: _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if inspect.isfunction(value):
        return _import_path(value)
    if isinstance(value, type):
        return _call(value, {})
    if isinstance(value, partial):
        # jsonargparse's partials call a function of its own, with the class as its last argument.
        is_parsed = value.func.__module__.startswith("jsonargparse")
        (kind,) = value.args[-1:] if is_parsed else (value.func, *value.args)
        return _call(kind, value.keywords)
    signature = inspect.signature(type(value).__init__)
    names = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    if not hasattr(value, "_call"):  # Only components remember how they were made.
        return _call(type(value), {name: getattr(value, name) for name in names})
    args, keywords = value._call
    return _call(type(value), dict(zip(names[: len(args)], args, strict=True)) | keywords)


def _call(kind: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(kind, type):
        raise TypeError(f"{kind} is no class.")
    return {"class_path": _import_path(kind), "init_args": _describe(arguments)}


def _import_path(named: Any) -> str:
    if "<" in named.__qualname__:
        raise ValueError(f"{named} cannot be imported.")
    return f"{named.__module__}.{named.__qualname__}"

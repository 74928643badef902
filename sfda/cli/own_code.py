"""A fingerprint of the user's own code that a run's settings name."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

from sfda.reporting.run_folder import binding_settings

LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_TEXTS: dict[str, tuple[object, bytes]] = {}


def fingerprint_own_code(config: str) -> str:
    """Changes with the files of the components and the network, and with the user's own modules
    that those import. The components' files decide the part before the dot, and others the rest.
    """
    settings = binding_settings(config)
    named = _modules_of(value for key, value in settings.items() if key.endswith("class_path"))
    waiting, found = [*named, *_modules_of([settings.get("model.network") or ""])], set()
    while waiting:
        if (name := waiting.pop()) not in found and _is_own(name):
            found.add(name)
            waiting += _imports(name)
    return ".".join(_digest(names) for names in (named, *filter(None, [found - named])))


def _modules_of(paths: Iterable[str]) -> set[str]:
    return {path.rpartition(".")[0] for path in paths if not path.startswith(("sfda.", "torch."))}


def _file(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return Path(file) if file else None


def _is_own(name: str) -> bool:
    file = _file(name)
    if file is None or file.suffix != ".py" or name.partition(".")[0] == "sfda":
        return False
    return "site-packages" not in file.parts and not any(map(file.is_relative_to, LIBRARIES))


def _imports(name: str) -> Iterator[str]:
    """The modules that a module's text imports at its top level."""
    module = sys.modules[name]
    for node in ast.parse(_text(name)).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), module.__package__)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _text(name: str) -> bytes:
    """A module's file when it was first asked for: a later edit does not change what runs."""
    module, file = sys.modules.get(name), _file(name)
    if module is None or file is None:
        return b""
    if name not in _TEXTS or _TEXTS[name][0] is not module.__spec__:  # Each import makes a new one.
        _TEXTS[name] = module.__spec__, file.read_bytes()
    return _TEXTS[name][1]


def _digest(names: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(map(_text, sorted(names)))).hexdigest()

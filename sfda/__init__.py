"""Source-free domain adaptation: adapt a trained classifier to unlabelled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sfda._utils.errors import InputError as InputError
    from sfda._utils.process import keep_freed_memory as keep_freed_memory
    from sfda.adapter import Adapter as Adapter
    from sfda.component import View as View
    from sfda.engine.registry import set_up as set_up
    from sfda.models import SourceModel as SourceModel
    from sfda.modules import AdaptationModule as AdaptationModule
    from sfda.modules import SourceTrainingModule as SourceTrainingModule
    from sfda.types import Outputs as Outputs
    from sfda.types import Prediction as Prediction
    from sfda.types import PseudoLabels as PseudoLabels

__version__ = "0.1.0"

# Imported on first use: `sfda --help` needs no torch, and an Adapter needs no Lightning.
_HOMES = {
    "AdaptationModule": "modules",
    "Adapter": "adapter",
    "InputError": "_utils.errors",
    "Outputs": "types",
    "Prediction": "types",
    "PseudoLabels": "types",
    "SourceModel": "models",
    "SourceTrainingModule": "modules",
    "View": "component",
    "keep_freed_memory": "_utils.process",
    "set_up": "engine.registry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sfda' has no attribute {name!r}")
    return getattr(import_module(f"sfda.{_HOMES[name]}"), name)

"""Everything that watches a run. Nothing here changes what the method does."""

from sfda.callbacks.base import StepCallback
from sfda.callbacks.checkpoints import Checkpoints
from sfda.callbacks.curves import Curves
from sfda.callbacks.run_writer import RunWriter

__all__ = [
    "Checkpoints",
    "Curves",
    "RunWriter",
    "StepCallback",
]

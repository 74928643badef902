"""Everything that watches a run. Nothing here changes what the method does."""

from sfda.callbacks.base import StepCallback
from sfda.callbacks.checkpoints import Checkpoints
from sfda.callbacks.curves import Curves
from sfda.callbacks.run_writer import RunWriter
from sfda.callbacks.wandb_dashboard import WandbDashboard
from sfda.reporting.wandb_runs import WandbOptions

__all__ = [
    "Checkpoints",
    "Curves",
    "RunWriter",
    "StepCallback",
    "WandbDashboard",
    "WandbOptions",
]

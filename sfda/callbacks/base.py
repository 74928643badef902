"""One set of hooks for ``fit``, ``test`` and ``predict``."""

from typing import Any

from lightning import Callback, Trainer

from sfda.reporting.watched import WatchedModule
from sfda.types import Step


class StepCallback(Callback):
    """Watches the steps of a run, whichever command makes them. It runs on every rank."""

    def __init__(self) -> None:
        self._resumed: dict[str, Any] | None = None

    def start(self, trainer: Trainer, module: WatchedModule) -> None:
        """Make fresh state. If the run resumes, ``restore`` follows."""

    def restore(self, state: dict[str, Any]) -> None:
        """Take up what ``state_dict`` gave."""

    def watch(self, trainer: Trainer, module: WatchedModule, step: Step) -> None:
        """See one batch, whole."""

    def finish(self, trainer: Trainer, module: WatchedModule) -> None:
        """The run is complete."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict  # Lightning loads it before the device and the data are known.

    def _start(self, trainer: Trainer, pl_module: Any) -> None:
        self.start(trainer, pl_module)
        if self._resumed is not None and trainer.state.fn == "fit":
            self.restore(self._resumed)
        self._resumed = None

    def _watch(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        self.watch(trainer, pl_module, pl_module.last_step)

    def _finish(self, trainer: Trainer, pl_module: Any) -> None:
        self.finish(trainer, pl_module)

    on_train_start = on_test_start = on_predict_start = _start
    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _watch
    on_train_end = on_test_end = on_predict_end = _finish

"""Saving at batch boundaries, so that an interrupted run can carry on."""

import logging
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from sfda._utils.errors import check_range
from sfda._utils.files import atomic_write, check_archive
from sfda._utils.lightning_internals import close_epoch

log = logging.getLogger(__name__)


class Interrupted(SystemExit):
    """A signal stopped the run. The exit status is 128 plus the signal's number."""


class Checkpoints(Checkpoint):
    """Keeps one checkpoint: renewed at an interval, and on SIGTERM, SIGUSR1 or Ctrl-C.

    Lightning's own handlers are replaced, since one saves in mid-step and the other exits with 0.
    Outside the main thread, which alone receives signals, only the interval applies. A checkpoint
    that cannot be written is reported, and the run goes on.

    Args:
        path: The file. Resume with ``trainer.fit(..., ckpt_path=path)``.
        minutes: The interval.
    """

    def __init__(self, path: str | Path, minutes: float = 5.0) -> None:
        self.path, self.seconds = Path(path), 60 * check_range("The checkpoint interval", minutes)
        self._signal = 0

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        trainer.strategy.checkpoint_io = _CheckedIO(self.path)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._saved_at = time.monotonic()
        _handle(("SIGTERM", "SIGUSR1", "SIGINT"), self._note)

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        _handle(("SIGTERM", "SIGUSR1"), signal.SIG_DFL)  # A frozen run has nothing to save.

    on_predict_start = on_test_start

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if not pl_module.epoch_ends:  # Otherwise the epoch's scores come first.
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.run_ends:
            return
        due = time.monotonic() - self._saved_at >= self.seconds
        wishes = [int(due), self._signal]
        if trainer.world_size > 1:  # One rank's wish is every rank's.
            on_device = torch.tensor(wishes, device=pl_module.device)
            wishes = trainer.strategy.reduce(on_device, reduce_op="max").tolist()
        if any(wishes):
            trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_at = time.monotonic()
        if wishes[1]:
            raise Interrupted(128 + wishes[1])

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        if pl_module.epoch_ends:
            close_epoch(checkpoint)

    def _note(self, number: int, frame: object) -> None:
        self._signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # The next Ctrl-C does not wait.


def _handle(names: tuple[str, ...], handler: Any) -> None:
    """Lightning puts the earlier handlers back when the run ends."""
    if threading.current_thread() is threading.main_thread():
        for name in names:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), handler)


class _CheckedIO(TorchCheckpointIO):
    """Writes the checkpoint at ``path`` atomically, and verifies it before it is loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        if Path(path) != self.path:
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            with atomic_write(self.path) as file:
                torch.save(checkpoint, file)
        except OSError as error:  # Caught here, since the other ranks wait for this one.
            log.warning("%s. The previous checkpoint, if any, stays.", error.strerror or error)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if Path(path) == self.path:
            check_archive(self.path)
        return super().load_checkpoint(path, *args, **kwargs)

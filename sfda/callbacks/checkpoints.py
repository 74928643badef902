"""Saving at batch boundaries, so that an interrupted run can carry on."""

import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from sfda._utils.errors import check_range
from sfda._utils.files import atomic_write, check_format

FORMAT = 1


class Interrupted(SystemExit):
    """A signal stopped the run. The exit status is 128 plus the signal's number."""


class Checkpoints(Checkpoint):
    """Keeps one checkpoint: renewed at an interval, and on SIGTERM, SIGUSR1 or Ctrl-C.

    Lightning's own handlers are replaced, since one saves in mid-step and the other exits with 0.

    Args:
        path: The file. Resume with ``trainer.fit(..., ckpt_path=path)``.
        minutes: The interval.
    """

    def __init__(self, path: str | Path, minutes: float = 5.0) -> None:
        self.path, self.seconds = Path(path), 60 * check_range("The checkpoint interval", minutes)
        self._signal = 0

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        trainer.strategy.checkpoint_io = _AtomicCheckpointIO()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._saved_at = time.monotonic()
        for name in ("SIGTERM", "SIGUSR1", "SIGINT"):  # Lightning puts the old handlers back.
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._note)

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A frozen run has nothing to save.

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
        checkpoint["format"] = FORMAT
        if pl_module.epoch_ends:
            # Lightning closes the epoch only after this hook. Resumed under `max_steps`, it would
            # take the next epoch for the open one, and skip it.
            loop = checkpoint["loops"]["fit_loop"]
            for counts in loop["epoch_progress"].values():
                counts["completed"] = counts["processed"] = counts["started"]
            batches = loop["epoch_loop.batch_progress"]
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        check_format(checkpoint, self.path, FORMAT)

    def _note(self, number: int, frame: object) -> None:
        self._signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # The next Ctrl-C does not wait.


class _AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict, path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)

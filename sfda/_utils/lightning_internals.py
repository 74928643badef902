"""Every use of a private name of Lightning, or of the layout of its checkpoints."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.nn.parallel import DistributedDataParallel


def train_loader(trainer: Trainer) -> Any:
    """What ``fit`` was given. ``trainer.train_dataloader`` is set only after the set-up hook."""
    return trainer.fit_loop._data_source.dataloader()


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


def is_fitting(module: LightningModule) -> bool:
    trainer = trainer_of(module)
    return trainer is not None and trainer.state.fn == "fit" and not trainer.state.finished


@contextmanager
def as_one_step(trainer: Trainer) -> Iterator[None]:
    """Advance ``global_step`` by one, even if the optimiser does not step."""
    before = trainer.global_step
    yield
    if trainer.global_step == before:
        progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        progress.increment_ready()
        progress.increment_completed()


def count_batches_as_steps(checkpoint: dict[str, Any]) -> None:
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]["total"]["processed"]
    steps = loop["epoch_loop.manual_optimization.optim_step_progress"]["total"]
    steps.update(ready=batches, completed=batches)


def syncs_batch_norm(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def forks_or_spawns(trainer: Trainer) -> bool:
    """Whether the fit runs in child processes, on copies of the module."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def hide_from_ddp(module: LightningModule, names: Iterable[str]) -> None:
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, list(names))


def leave_slurm_to_the_caller(trainer: Trainer) -> None:
    """Keep Lightning from requeuing the job, and from loading an ``hpc_ckpt`` unasked."""
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment):
        environment.auto_requeue = False
    trainer._checkpoint_connector._parse_ckpt_path = lambda _, path, **__: path  # type: ignore


def trainer_options(cli: LightningCLI) -> dict[str, Any]:
    return dict(cli._get(cli.config_init, "trainer"))


def build_trainer(cli: LightningCLI, options: dict[str, Any], callbacks: list[Any]) -> Trainer:
    return cli._instantiate_trainer(options, callbacks)


def close_epoch(checkpoint: dict[str, Any]) -> None:
    """Mark the epoch as complete in a checkpoint that is saved in ``on_train_epoch_end``.

    Lightning closes it only after that hook. Resumed under ``max_steps``, it would take the next
    epoch for the open one, and skip it.
    """
    loop = checkpoint["loops"]["fit_loop"]
    for counts in loop["epoch_progress"].values():
        counts["completed"] = counts["processed"] = counts["started"]
    batches = loop["epoch_loop.batch_progress"]
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)

"""Trainer settings that cannot work with the step, each refused with its remedy."""

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from sfda._utils.errors import InputError
from sfda._utils.lightning_internals import forks_or_spawns, syncs_batch_norm


def check_trainer(trainer: Trainer, fitting: bool) -> None:
    limits = (trainer.max_epochs, trainer.max_steps, trainer.limit_train_batches)
    if fitting and 0 in limits:
        raise InputError("The Trainer's limits leave no batch to fit on.")
    refused = {
        "gradient_clip_val": (trainer.gradient_clip_val, "set the model's clip_norm"),
        "accumulate_grad_batches": (trainer.accumulate_grad_batches != 1, "raise the batch size"),
        "overfit_batches": (vars(trainer)["overfit_batches"], "use limit_train_batches"),
        "sync_batchnorm": (syncs_batch_norm(trainer), "batch statistics already span all ranks"),
        "accelerator": (
            trainer.strategy.root_device.type not in ("cpu", "cuda"),
            "use cpu or cuda, since MPS and others lack float64 or some norm operators",
        ),
        "precision": (
            trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"),
            "use 32, bf16-mixed or 16-mixed",
        ),
        "strategy": (
            not isinstance(trainer.strategy, DDPStrategy | SingleDeviceStrategy)
            or forks_or_spawns(trainer),
            "use ddp in a script, and devices=1 in a notebook",
        ),
    }
    for name, (is_set, remedy) in refused.items():
        if is_set:
            raise InputError(f"The Trainer's {name} cannot be set this way: {remedy}.")

"""Keeping a logger's failure from ending the run that it watches."""

import logging
from typing import Any

log = logging.getLogger(__name__)

# The methods that a Trainer calls on a logger.
CALLS = ("log_metrics", "log_hyperparams", "log_graph", "save", "after_save_checkpoint", "finalize")


def guard(logger: object) -> None:
    """Make the logger's first failure a warning, and skip its later calls.

    It is changed in place, so that ``trainer.logger`` stays the object that the user gave.
    """
    failures: list[str] = []
    for name in CALLS:
        setattr(logger, name, _GuardedCall(logger, name, failures))


class _GuardedCall:
    """A class and not a closure, since some strategies pickle the loggers."""

    def __init__(self, logger: object, name: str, failures: list[str]) -> None:
        self.logger, self.name, self.failures = logger, name, failures

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self.failures:
            return
        kind = type(self.logger)
        try:
            getattr(kind, self.name)(self.logger, *args, **kwargs)
        except Exception as error:
            self.failures.append(self.name)
            log.warning("%s failed (%s). The run goes on without it.", kind.__name__, cause(error))


def cause(error: BaseException) -> str:
    """An error's message on one line, or its type if it has none."""
    return " ".join(str(error).split()) or type(error).__name__

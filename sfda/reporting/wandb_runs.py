"""Starting and finishing a W&B run, which must never prompt, end our run or block it.

The wandb package is imported only once it is used.
"""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sfda._utils.errors import InputError
from sfda._utils.files import as_cell
from sfda.reporting.loggers import cause

log = logging.getLogger(__name__)

MOST_ROWS = 10_000  # W&B shows no more of a run's table.
# How long to wait for W&B's server. WANDB_INIT_TIMEOUT and WANDB_FINISH_TIMEOUT override these.
TIMEOUTS = {"init_timeout": 30.0, "finish_timeout": 120.0}


@dataclass
class WandbOptions:
    """Where to log in W&B, and what may leave this machine.

    Args:
        project: The W&B project. By default $WANDB_PROJECT, or sfda.
        entity: The user or team. By default, the key's own.
        group: Shows runs together. A sweep sets it for its runs.
        name: The run's name. By default, that of its folder.
        images: Upload thumbnails of the surest and most doubtful images, and report.html.
        model: Upload the model's two files as an artifact.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    images: bool = False
    model: bool = False

    def __post_init__(self) -> None:
        import wandb

        try:  # Now, before an earlier run gives way to this one.
            wandb.Settings(project=self.project)
        except wandb.errors.UsageError as error:
            raise InputError(f"W&B refuses the project: {error}") from error


def start_run(options: WandbOptions, folder: Path, **arguments: Any) -> Any:
    """Start a run whose files go into ``folder``: online, else offline, else None."""
    try:
        run = _start(options, folder, **arguments)
        run.define_metric("samples")
        run.define_metric("*", step_metric="samples")
    except Exception as error:
        log.warning("W&B did not start (%s). The run goes on without it.", cause(error))
        _drop_service()
        return None
    return run


def finish_run(run: Any, exit_code: int = 0, upload: Callable[[], None] | None = None) -> None:
    """Call ``upload`` and finish the run. A failure or a long wait becomes one warning."""
    seconds = _timeouts()["finish_timeout"]
    uploading = _attempt(upload, seconds) if upload else None
    # W&B's own timeout should end this wait first, since that also stops its retries.
    finishing = _attempt(partial(run.finish, exit_code), 1.5 * seconds)
    if error := uploading or finishing:
        sync = f"wandb sync {run.settings.sync_dir}"
        log.warning("W&B may lack part of this run (%s). To upload it: %s", cause(error), sync)
    if finishing and not isinstance(finishing, TimeoutError):
        _drop_service()


def _attempt(call: Callable[[], None], seconds: float) -> BaseException | None:
    """Give the call's error, if any. It runs in a thread that is left behind after ``seconds``."""
    outcome: list[BaseException | None] = [TimeoutError()]

    def work() -> None:
        try:
            call()
            outcome.append(None)
        except BaseException as error:  # A dead service also raises SystemExit.
            outcome.append(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds or None)
    return outcome[-1]


def _drop_service() -> None:
    """Forget W&B's dead service process: the next run starts a new one, and the exit is quiet."""
    import wandb

    _attempt(wandb.teardown, TIMEOUTS["init_timeout"])


def _timeouts() -> dict[str, Any]:
    return {k: float(os.getenv(f"WANDB_{k.upper()}", default)) for k, default in TIMEOUTS.items()}


def _start(options: WandbOptions, folder: Path, **arguments: Any) -> Any:
    import wandb

    start = partial(
        wandb.init,
        project=project_name(options.project),
        entity=options.entity,
        group=options.group,
        name=options.name or folder.resolve().name,
        dir=folder.resolve(),  # W&B writes from a process of its own, in another directory.
        reinit="create_new",
        **arguments,
    )
    # The console is left alone: it names images, and W&B would upload it.
    settings = partial(wandb.Settings, console="off", quiet=True, **_timeouts())
    try:
        if (mode := wandb.setup().settings.mode) == "disabled":
            return start()
        if mode in ("offline", "dryrun"):
            reason = "is set to offline"
        elif not has_key():
            reason = "has no key (see `wandb login`)"
        else:
            return start(resume="allow", settings=settings(finish_timeout_raises=True))
    except (wandb.errors.CommError, wandb.errors.AuthenticationError) as error:
        reason = f"cannot be used ({cause(error)})"
    run = start(mode="offline", settings=settings(silent=True))
    log.warning("W&B %s. To upload this run later: wandb sync %s", reason, Path(run.dir).parent)
    return run


def project_name(given: str | None) -> str:
    import wandb

    return given or wandb.setup().settings.project or "sfda"


def has_key() -> bool:
    import wandb

    return wandb.login(prompt=False, verify=False)


def table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Any:
    """The first rows as a W&B table. Its page exports CSV, so text is guarded as in our own."""
    import wandb

    cells = [[as_cell(v) if isinstance(v, str) else v for v in row] for row in rows[:MOST_ROWS]]
    return wandb.Table(columns=list(columns), data=cells)

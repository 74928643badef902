"""Starting a W&B run without ever prompting. The wandb package is imported only then."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sfda._utils.errors import InputError
from sfda._utils.files import as_cell

log = logging.getLogger(__name__)

MOST_ROWS = 10_000  # W&B shows no more of a run's table.


@dataclass
class WandbOptions:
    """Where to log in W&B, and what may leave this machine.

    Args:
        project: The W&B project. By default $WANDB_PROJECT, or sfda.
        entity: The user or team. By default, the key's own.
        group: Shows runs together. A sweep sets it for its cells.
        name: The run's name. By default, that of its folder.
        images: Upload thumbnails of the surest and most doubtful images, and report.html.
        model: Upload the model folder as an artifact.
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
    """Start a run whose files go into ``folder``: online if that can be done, else offline."""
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
    settings = partial(wandb.Settings, console="off", quiet=True)
    try:
        if (mode := wandb.setup().settings.mode) == "disabled":
            return start()
        if mode in ("offline", "dryrun"):
            reason = "is set to offline"
        elif not has_key():
            reason = "has no key (see `wandb login`)"
        else:
            return start(resume="allow", settings=settings())
    except (wandb.errors.CommError, wandb.errors.AuthenticationError) as error:
        reason = f"cannot be used ({' '.join(str(error).split())})"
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

"""Create the ready-made W&B workspace, which shows the runs made with `--config wandb`."""

import re
from importlib.util import find_spec
from typing import Any

from sfda._utils.errors import InputError
from sfda.cli.commands import CommandParser


def main(command: str, args: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("--project", help="By default $WANDB_PROJECT, or sfda.")
    parser.add_argument("--entity", help="The user or team. By default, the key's own.")
    options = parser.parse_args(args)
    if not find_spec("wandb_workspaces"):
        raise InputError("The dashboard needs an extra: pip install wandb-workspaces")

    import wandb

    from sfda.reporting.loggers import cause
    from sfda.reporting.wandb_runs import has_key, project_name

    try:
        if not has_key():
            raise InputError(
                "The dashboard needs W&B's server: `wandb login`, and no offline mode."
            )
        entity = options.entity or wandb.setup().settings.entity or wandb.Api().default_entity
        print(workspace(str(entity), project_name(options.project)).save().url)
    except InputError:
        raise
    except Exception as error:  # Its server's errors share no base class.
        raise InputError(
            f"W&B did not save the dashboard: {cause(error)}. Check --entity, --project and "
            "the network."
        ) from error


def workspace(entity: str, project: str) -> Any:
    """The report's panels, then the final tables and a sweep's heat maps."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    from sfda.callbacks.wandb_dashboard import CHARTS, PER_CLASS, SWEEP_HEAT_MAPS, SWEEP_TABLE
    from sfda.reporting.panels import SCORES, SECTIONS, Panel

    def curves(panel: Panel) -> Any:
        keys: list[Any] = [key for key in panel.lines if not key.endswith("/")]
        groups = "|".join(f"^{re.escape(key)}" for key in panel.lines if key.endswith("/"))
        axis: dict[str, Any] = {"x": "samples", "title_x": "images seen"}
        return panels.LinePlot(title=panel.title, y=keys, metric_regex=groups or None, **axis)

    def bars(title: str, *keys: str) -> Any:
        return panels.BarPlot(title=title, metrics=[f"results/{key}" for key in keys])

    tables = [
        panels.CustomChart(
            query={"summaryTable": {"tableKey": f"{key}_table"}},
            chart_name=chart,
            chart_fields=fields,
            chart_strings={"title": title},
        )
        for key, (chart, title, fields) in CHARTS.items()
    ]
    sections = {
        "Results": [bars(SCORES[s], f"metrics/{s}", f"source_metrics/{s}") for s in SCORES],
        **{name: list(map(curves, section)) for name, section in SECTIONS.items()},
        "Classes": [*tables, panels.WeavePanelSummaryTable(table_name=PER_CLASS)],
        "Sweeps": [
            panels.MediaBrowser(title="Heat maps", media_keys=[SWEEP_HEAT_MAPS]),
            panels.WeavePanelSummaryTable(table_name=SWEEP_TABLE),
        ],
    }
    sections["Health"].insert(0, curves(Panel("Collapse alarm", {"health/alarm": ""})))
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="sfda",
        sections=[workspaces.Section(n, panels=p, is_open=True) for n, p in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="samples"),
    )

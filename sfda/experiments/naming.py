"""The names of methods and tasks in tables, above all for runs that no sweep made."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from sfda import presets
from sfda.experiments.sweep_file import short_keys
from sfda.reporting.run_folder import flatten

TASK_SETTINGS = ("data.path", "data.classes", "data.split", "data.holdout")
INCIDENTAL_SETTINGS = ("seed_everything", "model.source", "model.score_source", "save_")
ROLES = ("model.pseudo_labeler", "model.loss", "model.weightings", "model.predictor")
DEFAULT_PREDICTOR = "EntropyPredictor"

Settings = dict[str, Any]


def method_name(variant: str, grid: Settings) -> str:
    return " ".join([variant, *(f"{key}={value}" for key, value in short_keys(grid).items())])


def method_settings(config: Settings) -> Settings:
    """Those of the binding settings that must be equal among runs that are averaged."""
    return {k: value for k, value in config.items() if not k.startswith(INCIDENTAL_SETTINGS)}


def name_plain_runs(found: Iterable[tuple[Settings, Settings, Settings]]) -> list[Settings]:
    """Give each row a method and a task, from its results and its binding settings.

    A method is named after its preset and how it departs from that, and a task after its images.
    Whatever else differs among those of one name is added to it.
    """
    runs = [row | _describe(results, config) for row, results, config in found]
    methods, tasks, sources = defaultdict(list), defaultdict(list), defaultdict(set)
    for run in runs:
        methods[run["variant"]].append(run["settings"])
        tasks[run["pair"]].append(run["task"])
        repeat = ascii([run[key] for key in ("variant", "settings", "task", "seed")])
        sources[repeat].add(run["source"])
    # Each seed may have its own source model. Two for one seed are two tasks.
    by_source = any(len(models) > 1 for models in sources.values())
    for run in runs:
        run["grid"] |= _distinctive(run["settings"], methods[run["variant"]])
        extras = _distinctive(run["task"], tasks[run["pair"]])
        extras |= {"source": run["source"]} if by_source else {}
        run["pair"] = method_name(run["pair"], extras)
    return [run | {"shift": "", "settings": ""} for run in runs]


def _describe(results: Settings, config: Settings) -> Settings:
    settings, preset = method_settings(config), results.get("preset")
    task = {k: settings.pop(k) for k in list(settings) if k.startswith(TASK_SETTINGS)}
    components, settings, departures = _components(settings), _with_class_names(settings), {}
    if results["protocol"] == "frozen":
        variant = f"frozen {config['model.source']}"
    else:
        variant = preset or " + ".join(sorted(components.values())) or "no components"
        if preset in presets.method_names():
            # A component that the preset lacks is a departure too.
            shipped = dict.fromkeys(components) | _preset_settings(preset)
            departures = {k: v for k, v in settings.items() if shipped.get(k, v) != v}
    return {
        "sweep": "runs",
        "variant": variant,
        "grid": departures,
        "pair": Path(config["data.path"]).name,
        "seed": config["seed_everything"],
        "settings": settings,
        "task": task,
        "source": config["model.source"],
    }


def _distinctive(own: Settings, group: Iterable[Settings]) -> Settings:
    return {k: value for k, value in own.items() if any(other.get(k) != value for other in group)}


def _with_class_names(settings: Settings) -> Settings:
    """Shorten ``model.loss.a.class_path: file.MyLoss`` to ``model.loss.a: MyLoss``."""
    return {
        key.removesuffix(".class_path"): value.rpartition(".")[2]
        if key.endswith(".class_path")
        else value
        for key, value in settings.items()
    }


def _components(settings: Settings) -> dict[str, str]:
    paths = {k: v for k, v in settings.items() if k.startswith(ROLES) and k.endswith("class_path")}
    named = _with_class_names(paths).items()
    return {k: name for k, name in named if "init_args" not in k and name != DEFAULT_PREDICTOR}


@cache
def _preset_settings(name: str) -> Settings:
    """A preset's settings, over the defaults of the plain options."""
    from sfda.method import Method  # It imports torch, which a sweep's report does without.

    plain = {k: v for k, v in vars(Method()).items() if isinstance(v, str | int | float | None)}
    defaults = dict(flatten({"model": plain, "data": {"batch_size": 64}}))
    own = dict(flatten(presets.read_config(presets.find_config(name))))
    return defaults | _with_class_names(own)

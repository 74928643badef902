"""Reading a sweep's YAML file into its runs."""

import hashlib
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import yaml

from sfda import presets
from sfda._utils.errors import InputError, abbreviate
from sfda._utils.files import check_format

FORMAT = 1
ERROR_FILE = "error.txt"
RESERVED = {
    "run_dir": "--out",
    "seed_everything": "the file's seeds",
    "model.source": "a pair's model",
    "data.path": "a pair's source and target",
}
MOST_RUNS = 1_000_000
SWEEP_KEYS = ("format", "tasks", "variants", "grid", "seeds", "source_seed", "settings", "source",
              "only", "choose_on")  # fmt: skip


@dataclass(frozen=True)
class SweepTask:
    """A pair of domains under one category shift, as the flags of its two sides."""

    pair: str
    shift: str
    training: tuple[str, ...]  # Empty if the source model is given.
    target: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.pair}_{self.shift}"


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep."""

    task: SweepTask
    variant: str
    point: dict[str, str]  # The grid's values, as they were written.
    seed: int
    source_seed: int
    flags: tuple[str, ...]
    choose_on: str  # A regular expression for the sweep's tuning tasks. Empty if it has none.

    @property
    def awaits_choice(self) -> bool:
        """Whether it is needed only if its grid point does best on the tuning tasks."""
        return bool(self.point) and not found_in(self.task.name, [self.choose_on])

    @property
    def name(self) -> str:
        """Also its folder, below the sweep's."""
        point = [_as_folder(f"{key}={value}") for key, value in short_keys(self.point).items()]
        names = [_as_folder(self.task.name), _as_folder(self.variant), *point]
        return "/".join([*names, f"seed{self.seed}"])


def short_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Name each setting by the shortest ending that tells it from the others.

    >>> list(short_keys({"model.lr": 1, "loss.a.weight": 2, "loss.b.weight": 3}))
    ['lr', 'a.weight', 'b.weight']
    """

    def ending(key: str) -> str:
        parts = [part for part in key.split(".") if part != "init_args"]
        others = [f".{k}".replace(".init_args", "") for k in settings if k != key]
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next((e for e in endings if not any(o.endswith(f".{e}") for o in others)), key)

    return {ending(key): value for key, value in settings.items()}


def read_sweep(path: Path, data_root: Path) -> list[SweepRun]:
    """The runs of a sweep file, task by task."""
    sweep = _mapping(_read(path), str(path), SWEEP_KEYS)
    check_format({"format": _number(sweep.get("format", FORMAT), "format")}, path, FORMAT)
    seeds = [_number(seed, "seeds") for seed in _listed(sweep.get("seeds", 0))]
    fixed_seed = _number(sweep["source_seed"], "source_seed") if "source_seed" in sweep else None
    tasks = list(_tasks(sweep.get("tasks", []), path, data_root, sweep.get("source", {})))
    variants = _mapping(sweep.get("variants", {"default": {}}), "variants")
    choose_on = _text(sweep.get("choose_on", ""))
    if choose_on and len({found_in(task.name, [choose_on]) for task in tasks}) < 2:
        names = abbreviate(task.name for task in tasks)
        raise InputError(f"choose_on must match some of the tasks, and not all. They are {names}.")
    common = _flags(sweep.get("settings", {}))
    runs: list[SweepRun] = []
    for variant, content in variants.items():
        settings = dict(_mapping(content, f"The variant {variant}"))
        grid = _mapping(sweep.get("grid", {}), "grid") | _mapping(settings.pop("grid", {}), "grid")
        axes = [[_text(value) for value in _listed(values)] for values in grid.values()]
        if len(runs) + len(tasks) * len(seeds) * prod(map(len, axes)) > MOST_RUNS:
            raise InputError(f"{path} has more than {MOST_RUNS:,} runs. Split it.")
        patterns = [*_listed(sweep.get("only", [])), *_listed(settings.pop("only", []))]
        own = []
        for task, values, seed in product(tasks, product(*axes), seeds):
            point = dict(zip(grid, values, strict=True))
            flags = (*task.target, *common, *_flags(settings), *_flags(point))
            source_seed = seed if fixed_seed is None else fixed_seed
            own.append(SweepRun(task, variant, point, seed, source_seed, flags, choose_on))
        runs += [run for run in own if found_in(run.name, patterns)]
    if not runs:
        raise InputError(f"{path} has no runs: it needs a task, a variant and a seed.")
    if twice := [name for name, n in Counter(c.name.casefold() for c in runs).items() if n > 1]:
        raise InputError(f"{path} names some runs twice: {abbreviate(twice, 3)}.")
    return sorted(runs, key=lambda run: tasks.index(run.task))


def found_in(name: str, patterns: Sequence[str]) -> bool:
    """Whether the name contains every one of these regular expressions."""
    try:
        return all(re.search(str(pattern), name) for pattern in patterns)
    except re.error as error:
        raise InputError(f"{error.pattern!r} is not a regular expression: {error}.") from error


def shard(runs: Sequence[SweepRun], index: int, count: int) -> list[SweepRun]:
    """Deal the runs in rounds, each in a new order.

    A fixed stride would fall in step with the grid, and give one shard all of the slowest method.
    """
    places = (
        start + random.Random(start).sample(range(count), count)[index]
        for start in range(0, len(runs), count)
    )
    return [runs[place] for place in places if place < len(runs)]


def _tasks(
    entries: Any, path: Path, data_root: Path, recipe: Any, parents: tuple[Path, ...] = ()
) -> Iterator[SweepTask]:
    """An entry is a group of tasks, or names a file whose ``tasks`` are taken over."""
    for entry in _listed(entries):
        if isinstance(entry, str):
            beside = path.parent / entry
            file = (beside if beside.is_file() else presets.find_config(entry)).resolve()
            if file in parents:
                raise InputError(f"The tasks of {file} include themselves.")
            listed = _mapping(_read(file), str(file)).get("tasks", [])
            yield from _tasks(listed, file, data_root, recipe, (*parents, file))
            continue
        group = _mapping(entry, "A group of tasks", ("pairs", "shifts", "source", "settings"))
        pairs = _mapping(group.get("pairs"), "pairs")
        shifts = _mapping(group.get("shifts", {"closed": {}}), "shifts")
        for pair, shift in product(pairs, shifts):
            sides = _mapping(pairs[pair], pair, ("source", "model", "target", "holdout"))
            if "target" not in sides or ("source" in sides) == ("model" in sides):
                raise InputError(f"The pair {pair} needs a target, and a source or a model.")
            places = {side: data_root / str(name) for side, name in sides.items()}
            split, training = _flags(shifts[shift]), []
            target = [f"--data.path={places['target']}", *split, *_flags(group.get("settings", {}))]
            if "holdout" in sides:
                target.append(f"--data.holdout_path={places['holdout']}")
            if "model" in sides:
                target.append(f"--model.source={Path(sides['model']).resolve()}")
            else:
                training = ["--config=source", f"--data.path={places['source']}", *split]
                training += [*_flags(group.get("source", {})), *_flags(recipe)]
            yield SweepTask(pair, shift, tuple(training), tuple(target))


def check_not_reserved(keys: Iterable[str]) -> None:
    for key in keys:
        if key in RESERVED:
            raise InputError(f"The sweep sets {key} for each run. Use {RESERVED[key]}.")


def _flags(settings: Any) -> list[str]:
    check_not_reserved(_mapping(settings, "Settings"))
    return [
        f"--{key}={_text(value)}"
        for key, given in settings.items()
        for value in (_listed(given) if key == "config" else [given])
    ]


class _TextLoader(yaml.SafeLoader):
    """Leaves values as written, for the command line to read: the class 007 must not become 7."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


class _TextDumper(yaml.SafeDumper):
    yaml_implicit_resolvers = {}  # noqa: RUF012


def _read(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _TextLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    style: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": 2**30}
    return yaml.dump(value, Dumper=_TextDumper, **style).strip()


def _mapping(value: Any, what: str, keys: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a mapping, got {value!r}.")
    if keys and (strange := [key for key in value if key not in keys]):
        raise InputError(f"{what} has no key {abbreviate(strange)}. It takes {', '.join(keys)}.")
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _number(value: Any, key: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", str(value)):
        raise InputError(f"{key} takes whole numbers from 0, got {value!r}.")
    return int(value)


def _as_folder(name: str) -> str:
    """One level of a path, whatever the name holds.

    >>> _as_folder("comet, rate 1e-3"), _as_folder("../up")
    ('comet_rate_1e-3', 'up')
    """
    plain = re.sub(r"[^\w=.+-]+", "_", name).strip("._")
    if 0 < len(plain) <= 60:
        return plain
    return plain[:51] + "_" + hashlib.sha256(ascii(name).encode()).hexdigest()[:8]

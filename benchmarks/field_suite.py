"""The field suite: `auto` against the unadapted model, on ordinary classifiers and untidy streams.

    python benchmarks/field_suite.py DATA_ROOT OUT [--part untouched] [--study streams] [--seeds 0]

A study is one of field_studies.py, or a preset's name.
Each pair and seed leaves a file of scores in OUT, and is not run again. Then all are summarised.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
from field_pairs import PAIRS, source_model
from field_streams import Domain
from field_studies import STUDIES, preset

import sfda
from sfda.presets import method_names


def summarise(scores: pd.DataFrame) -> str:
    """A stream is harmed if it ends more than 3 points below the unadapted model."""
    scores = scores.assign(gain=scores.score - scores.unadapted)
    opened = scores.stream.str.contains("open|blank")
    closed = ~opened & (scores.stream != "only unknown")
    columns = {
        "streams": scores.gain.notna(),
        "unadapted": scores.unadapted,
        "gain": scores.gain,
        "harmed %": 100 * (scores.gain < -3),
        "by over 10 %": 100 * (scores.gain < -10),
        "worst": scores.gain,
        "H-score": scores.score[opened],
        "rejected if closed %": scores.rejected[closed],
    }
    how = dict.fromkeys(columns, "mean") | {"streams": "sum", "worst": "min"}
    tables = [pd.DataFrame(columns).groupby(scores.variant, sort=False).agg(how)]
    tables += [scores.pivot_table("gain", by, "variant", sort=False) for by in ("stream", "pair")]
    tables.append(scores.pivot_table("gain", "seed", "variant", sort=False))
    return "\n\n".join(table.round(1).to_string() for table in tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", type=Path, help="Holds the folders that field_pairs.py names.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", choices=["tuning", "untouched"], default="tuning")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, help="Instead of a whole part.")
    studies = [*STUDIES, *method_names()]
    parser.add_argument("--study", nargs="+", choices=studies, default=["streams"])
    parser.add_argument("--epochs", type=int, default=15, help="The most that a preset gets.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    sfda.keep_freed_memory()
    part = [name for name in PAIRS if PAIRS[name].untouched == (options.part == "untouched")]
    files = []
    for study, seed, name in product(options.study, options.seeds, options.pairs or part):
        files.append(file := options.out / study / f"{name}-{seed}.csv")
        if not file.exists():
            model = source_model(name, options.root, options.out / "models", seed)
            run = STUDIES.get(study) or partial(preset, study, options.epochs)
            rows = run(Domain(PAIRS[name], options.root, model, seed))
            table = pd.DataFrame(rows).assign(pair=name, seed=seed)
            file.parent.mkdir(parents=True, exist_ok=True)
            table.to_csv(file, index=False)
    print(summarise(pd.concat(map(pd.read_csv, files), ignore_index=True)))


if __name__ == "__main__":
    main()

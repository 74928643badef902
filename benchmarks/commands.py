"""Seconds and peak memory of each command, from its start to its exit, on few and on many images.

    python benchmarks/commands.py FOLDER [--images 640 20000]

FOLDER holds a folder for each class. The network is the small CNN, so that it hides no other cost.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

SOURCE = "--config source --model.backbone small_cnn --trainer.max_epochs 1"
COMMANDS = {
    "inspect": "inspect images.csv",
    "fit --config source": f"fit {SOURCE} --data.path images.csv --run_dir source",
    "fit": "fit --model.source source/model --data.path images.csv --run_dir run",
    "test": "test --model.source run/model --data.path images.csv --run_dir tested",
    "predict": "predict --model.source run --data.path images.csv --run_dir predicted",
    "review": "review run --count 50 --purpose verdict",
    "verdict": "verdict run run/review/labels.csv",
    "report": "report run",
    "export, weights": "export run/model weights.pt",
    "export, ONNX": "export run/model model.onnx",
}


def measure(command: str, folder: Path) -> str:
    start = time.perf_counter()
    words = [sys.executable, "-m", "sfda", *command.split()]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"sfda {command} failed.")
    return f"{time.perf_counter() - start:.1f} s ({usage.ru_maxrss / 1e6:.1f} GB)"


def column(paths: list[Path], folder: Path) -> Iterator[str]:
    write_labels(paths, folder / "images.csv")
    for name, command in COMMANDS.items():
        if name == "verdict":
            sheet = folder / "run/review/labels.csv"
            write_labels(list(map(Path, pd.read_csv(sheet).path)), sheet)
        yield measure(command, folder)


def write_labels(paths: list[Path], file: Path) -> None:
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table.to_csv(file, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", nargs="+", type=int, default=[640, 20_000])
    options, table = parser.parse_args(), {}
    paths = sorted(options.folder.resolve().glob("*/*"))
    np.random.default_rng(0).shuffle(paths)
    for count in options.images:
        with tempfile.TemporaryDirectory() as folder:
            table[f"{len(paths[:count])} images"] = list(column(paths[:count], Path(folder)))
    print(pd.DataFrame(table, index=list(COMMANDS)).to_string())


if __name__ == "__main__":
    main()

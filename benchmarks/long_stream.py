"""How soon a run over very many paths starts, and whether its memory stays flat.

    python benchmarks/long_stream.py

The images are hard links to a few generated files, and the network is tiny, so that what grows
with the stream is not lost beside what does not. Times are of one process, after its imports.
"""

import argparse
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from PIL import Image

import sfda.cli.run  # Imported ahead of the clock.
from sfda.__main__ import main as sfda_main
from sfda.models import Architecture

CLASSES = [f"class_{index:02}" for index in range(50)]


class Probe(Callback):
    started = (0.0, 0.0)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        done, total = args[-1] + 1, int(trainer.num_training_batches)
        if done == 1:
            wall, cpu = np.subtract(clocks(), self.started)
            report(f"  first batch done after {wall:.1f} s ({cpu:.1f} s of CPU)")
        elif done in (total // 10, total // 2, total):
            report(f"  peak memory after {done} batches: {peak_megabytes()} MB")


def clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def peak_megabytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6


def report(line: str) -> None:
    print(line, file=sys.__stdout__, flush=True)


def write_data(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    with (folder / "list.txt").open("w") as listed, (folder / "table.csv").open("w") as table:
        table.write("path,label\n")
        for index in range(count):
            label = index % len(CLASSES)
            path = f"images/{CLASSES[label]}/{index:07}.png"
            if index == label:
                (folder / path).parent.mkdir(parents=True)
                Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(folder / path)
            else:
                (folder / path).hardlink_to((folder / path).with_stem(f"{label:07}"))
            listed.write(f"{path} {label}\n")
            table.write(f"{path},{CLASSES[label]}\n")


def fit(folder: Path, data: str, method: str, *flags: str) -> None:
    report(data)
    settings = {"config": method, "model.source": folder / "model", "data.path": folder / data}
    settings |= {"run_dir": folder / f"run_{data}", "trainer.callbacks": "__main__.Probe"}
    settings |= {"trainer.accelerator": "cpu", "trainer.enable_progress_bar": "false"}
    Probe.started = clocks()
    with redirect_stdout(None):
        sfda_main(["fit", *(f"--{key}={value}" for key, value in settings.items()), *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=553_880, help="Ten times VisDA's target.")
    parser.add_argument("--method", default="comet")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder, options.images)
        model = sfda.SourceModel.create(Architecture("small_cnn"), CLASSES, image_size=8)
        model.save(folder / "model")
        fit(folder, "images", options.method, "--data.num_workers=0")
        report(f"  peak memory with the results written: {peak_megabytes()} MB")
        for data in ("list.txt", "table.csv"):
            fit(folder, data, options.method, "--trainer.limit_train_batches=1", "--report=false")


if __name__ == "__main__":
    main()

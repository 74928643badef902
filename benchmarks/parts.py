"""The speed of single parts: augmentation, decoding, the Gaussian mixture, and a sweep's cell."""

import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from workload import BATCH, Workload

from sfda import Adapter, Outputs, SourceModel
from sfda._utils.process import set_up_process
from sfda._utils.randomness import SampleRng
from sfda.cli.run import Run
from sfda.data import ImageCache, JitterAndWarp
from sfda.data.decoding import decode
from sfda.data.rand_augment import RandAugment
from sfda.experiments.sweep_runner import LEAN
from sfda.models import Architecture, Preprocessing


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median, after one call that warms up."""
    laps = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps[1:])


def augmentations() -> None:
    chunks, rng = torch.rand(BATCH, 3, 224, 224).split(8), SampleRng(0, 0, torch.arange(BATCH))
    for view in (JitterAndWarp(), RandAugment()):
        taken = seconds(
            lambda view=view: [view(x, rng[8 * i : 8 * i + 8], True) for i, x in enumerate(chunks)]
        )
        print(f"{type(view).__name__} on {BATCH} images of 224 px: {taken:.3f} s")


def large_photo(folder: Path) -> None:
    random, file = np.random.default_rng(0), str(folder / "photo.jpg")
    smooth = Image.fromarray(random.integers(8, 248, (30, 40, 3), np.uint8)).resize((4032, 3024))
    grainy = np.asarray(smooth) + random.normal(0, 3, (3024, 4032, 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, quality=90)
    resize = Preprocessing(224, margin=32).resize
    reduced, full = (seconds(lambda s=side: resize(decode(file, s)[None])) for side in (256, 0))
    print(f"A JPEG file of 12 megapixels to 256 px: {reduced:.3f} s; decoded in full: {full:.3f} s")


def mixture() -> None:
    model = SourceModel.create(Architecture("small_cnn"), [str(name) for name in range(345)])
    memory = Adapter.from_preset("gmm", model).memories["mixture"]
    outputs = Outputs.of(torch.randn(BATCH, 345), torch.randn(BATCH, 256))
    print(
        f"GMM update and posterior, 345 classes: {seconds(lambda: memory.observe(outputs)):.4f} s"
    )


def sweep_cell(folder: Path) -> None:
    """Cells of the pseudo-labeling study, in a process that has decoded their images before."""
    work = Workload(folder, "small_cnn", 9, 188, "cpu", "32", 0)
    work.write()
    flags = ["--config=simulated_ce", f"--model.source={work.model}", f"--data.path={work.images}"]
    flags += [*LEAN, f"--run_dir={folder / 'cell'}", "--overwrite", "--trainer.accelerator=cpu"]
    flags += ["--model.lr=1e-6"]
    cache, model, seeds = ImageCache(2048), SourceModel.load(work.model), count(1)
    images = work.batch().contiguous(memory_format=torch.channels_last)

    def cell(seed: int) -> None:
        Run("fit", [*flags, f"--seed_everything={seed}"], cache).execute()

    def bare_passes(train: bool) -> None:
        for _ in range(work.steps):
            with torch.set_grad_enabled(train):
                logits = model(images).logits
            if train:
                logits.sum().backward()
                model.zero_grad()

    cases = {
        "the first of a seed, with its frozen pass": lambda: cell(next(seeds)),
        "a later one, which shares that pass": lambda: cell(0),
        "the floor of the frozen pass": lambda: bare_passes(False),
        "the floor of training": lambda: bare_passes(True),
    }
    for name, case in cases.items():
        print(f"A cell of {work.steps * BATCH} digits, {name}: {seconds(case):.2f} s")


if __name__ == "__main__":
    set_up_process()
    augmentations()
    mixture()
    with tempfile.TemporaryDirectory() as scratch:
        large_photo(Path(scratch))
        sweep_cell(Path(scratch))

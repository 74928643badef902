"""Generated images, and short ways to run the real CLI on them."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from sfda import presets
from sfda.cli.run import Run
from sfda.data import find_images
from sfda.reporting.run_folder import flatten

SOURCE_CLASSES = ["ant", "bee", "cat", "dog"]
TARGET_CLASSES = ["ant", "bee", "dog", "eel"]
ADAPTATION_PRESETS = [name for name in presets.method_names() if name != "source"]
REFERENCE = json.loads((Path(__file__).parent / "reference_values.json").read_text())


def write_images(folder, classes, count, shifted, size=16):
    """Class folders of noisy block patterns, one per name; shifted ones are dim and noisier."""
    random = np.random.default_rng(int(shifted))
    for index in range(count):
        name = classes[index % len(classes)]
        pattern = np.random.default_rng(list(name.encode())).random((4, 4, 3))
        pixels = np.kron(pattern, np.ones((size // 4, size // 4, 1)))
        pixels = 0.3 + 0.6 * pixels if shifted else pixels
        pixels = pixels + random.normal(0, 0.25 if shifted else 0.1, pixels.shape)
        (folder / name).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8))
        image.save(folder / name / f"{index:03}.png")
    return folder


def load_images(folder):
    """A folder's images as one uint8 tensor, in the files' order, and their true labels."""
    images = find_images(folder)
    return torch.stack([images.read(i) for i in range(len(images))]), images.labels(SOURCE_CLASSES)


def command_line(images, run_dir, *configs, **options):
    settings = {"data.path": images, "run_dir": run_dir, "data.batch_size": 16}
    settings |= {"trainer.enable_progress_bar": False, "trainer.accelerator": "cpu"} | options
    configs = [name if str(name).startswith("--") else f"--config={name}" for name in configs]
    return configs + [f"--{key}={_text(value)}" for key, value in settings.items()]


def run(command, images, run_dir, *configs, **options):
    """Run `sfda COMMAND` in this process, and give its results."""
    return Run(command, command_line(images, run_dir, *configs, **options)).execute()


def short_run(preset):
    """Options that cut an offline preset to two epochs."""
    epochs = (
        presets.read_config(presets.find_config(preset)).get("trainer", {}).get("max_epochs", 1)
    )
    return {"trainer.max_epochs": min(epochs, 2)}


def predictions(run_dir):
    with (Path(run_dir) / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def weights(run_dir):
    return load_file(Path(run_dir) / "model" / "model.safetensors")


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def assert_same_run(run_dir, expected_dir, tolerance=0.0):
    """Two run folders hold the same answers, scores, curves and weights, whatever their timings."""

    def content(folder):
        folder = Path(folder)
        results = json.loads((folder / "results.json").read_text())
        curves = pd.read_csv(folder / "metrics.csv").drop(columns="images_per_second")
        answers = pd.read_csv(folder / "predictions.csv", index_col=["path", "prediction"])
        scores = {k: v for k, v in flatten(results) if v != {} and not k.startswith("speed")}
        scores = {k: repr(v) if isinstance(v, list) else v for k, v in scores.items()}
        return answers, curves, scores, weights(folder) if (folder / "model").exists() else {}

    (*tables, scores, tensors), (*expected_tables, expected_scores, expected) = map(
        content, (run_dir, expected_dir)
    )
    close = {"atol": tolerance, "rtol": tolerance}
    for pair in zip(tables, expected_tables, strict=True):
        pd.testing.assert_frame_equal(*pair, check_exact=False, obj=str(run_dir), **close)
    assert scores == pytest.approx(expected_scores, abs=2 * tolerance), run_dir
    torch.testing.assert_close(tensors, expected, msg=lambda text: f"{run_dir}: {text}", **close)


def _text(value):
    return json.dumps(value) if isinstance(value, bool | dict | list | None) else value

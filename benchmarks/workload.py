"""Generated JPEG files and an untrained model: speed depends on shapes, not on what is learnt."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sfda import Adapter, Outputs, SourceModel
from sfda.data import find_images
from sfda.method import Method
from sfda.models import Architecture

BATCH = 64


@dataclass(frozen=True)
class Workload:
    folder: Path
    network: str
    classes: int
    steps: int
    device: str
    precision: str
    workers: int
    compile: bool = False
    guide: str | None = Method.guide

    @property
    def images(self) -> Path:
        return self.folder / f"images-{self.side}-{self.steps}"

    @property
    def model(self) -> Path:
        return self.folder / f"{self.network}-{self.classes}"

    @property
    def side(self) -> int:
        """Of the files: a digit's, or about that of VisDA's and Office-31's pictures."""
        return 32 if self.network == "small_cnn" else 300

    def write(self) -> None:
        if not self.images.exists():
            self._write_images()
        names = [f"{index:03}" for index in range(self.classes)]
        torch.manual_seed(0)
        model = SourceModel.create(Architecture(self.network), names)
        # One pass gives the norm layers statistics that keep the activations at a usual size.
        Adapter(model, in_place=True, norm="batch").step(self.batch()[:32])
        model.head.parametrizations.weight.original0.data *= 3
        model.save(self.model)

    def batch(self) -> torch.Tensor:
        images = find_images(self.images)
        return torch.stack([images.read(index) for index in range(BATCH)])

    def comet_thresholds(self) -> tuple[float, float]:
        """Entropies at which the teacher selects half of the samples."""
        with torch.no_grad():
            model = SourceModel.load(self.model)
            logits = torch.cat([model(chunk).logits for chunk in self.batch().split(8)])
        low, high = Outputs.of(logits).entropy.quantile(torch.tensor([0.25, 0.75])).tolist()
        return low, high

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bf16-mixed")

    def _write_images(self) -> None:
        """The same 64 pictures over and over, so that one calibration holds for every batch."""
        random, files = np.random.default_rng(0), []
        for index in range(BATCH * self.steps):
            files.append(
                self.images / f"{index * 9 // (BATCH * self.steps):03}" / f"{index:06}.jpg"
            )
            files[-1].parent.mkdir(parents=True, exist_ok=True)
            if index >= BATCH:
                files[-1].hardlink_to(files[index % BATCH])
                continue
            coarse = random.integers(0, 256, (self.side // 8, self.side // 8, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize((self.side, self.side)).save(files[-1], quality=90)


class Stopwatch:
    """Times the later steps. The first ones pay for set-up, and fetch their memory."""

    def __init__(self) -> None:
        self.laps: list[float] = []

    def lap(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.laps.append(time.perf_counter())

    @property
    def seconds_per_step(self) -> float:
        """The mean over the later half of the steps."""
        start = (len(self.laps) - 1) // 2
        return (self.laps[-1] - self.laps[start]) / (len(self.laps) - 1 - start)

"""What callbacks and reports may know about the LightningModule that they watch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch

from sfda.adapter import Adapter
from sfda.data import ImageLoader
from sfda.metrics.running import RunningScores
from sfda.models import SourceModel
from sfda.types import Step


class WatchedModule(Protocol):
    """``sfda.modules.StepModule`` implements it, and describes each member."""

    adapter: Adapter
    metrics: RunningScores
    last_step: Step
    trains_source: bool
    epoch_ends: bool
    first_id: int

    @property
    def model(self) -> SourceModel: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def total_batches(self) -> float: ...

    @property
    def is_streaming(self) -> bool: ...

    def frozen_pass(self, loader: ImageLoader) -> Iterator[Step]: ...

    def save(self, folder: str | Path) -> None: ...

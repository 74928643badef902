"""Adapting a source model under a Trainer."""

from pathlib import Path
from typing import Any, Self

from sfda import presets
from sfda.adapter import Adapter
from sfda.data import ImageLoader
from sfda.method import Method
from sfda.models import SourceModel
from sfda.modules.driver import StepModule


class AdaptationModule(StepModule):
    """Adapts a source model, in place, to the images that it is fitted on.

    Args:
        source: A model folder, or a SourceModel.
        score_source: Also score the unadapted model on the same images. This takes one more
            frozen pass, unless the method makes one anyway.
    """

    def __init__(
        self, source: str | SourceModel, score_source: bool = True, **options: Any
    ) -> None:
        super().__init__()
        self.method = Method(**options)
        self.score_source = score_source
        self.folder = None if isinstance(source, SourceModel) else Path(source)
        # Not a child: the Adapter will hold it, and a checkpoint should name each weight once.
        model = source if isinstance(source, SourceModel) else SourceModel.load(source)
        object.__setattr__(self, "_model", model)

    @classmethod
    def from_preset(cls, preset: str | Path, source: str | SourceModel, **overrides: Any) -> Self:
        """Use a preset's ``model`` section. Its epochs and batch size are yours to set."""
        return cls(source, **presets.method_options(preset) | overrides)

    @property
    def model(self) -> SourceModel:
        return vars(self)["_model"]

    def adapter_to_fit(self, loader: ImageLoader | None, **placement: Any) -> Adapter:
        offline = self.method.offline or self.trainer.max_epochs != 1
        options: dict[str, Any] = vars(self.method) | {"offline": offline}
        return Adapter(self.model, score_source=self.score_source, **placement, **options)

    def frozen_adapter(self, **placement: Any) -> Adapter:
        names = ("predictor", "threshold", "memories")
        options = placement | {name: getattr(self.method, name) for name in names}
        if self.folder is None:
            return Adapter(self.model, **options)
        return Adapter.load(self.folder, self.model, **options)

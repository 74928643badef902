"""Adapting a source model under a Trainer."""

from pathlib import Path
from typing import Any, Literal, Self

from sfda import presets
from sfda._utils.errors import InputError
from sfda.adapter import Adapter
from sfda.data import ImageLoader, StreamLoader
from sfda.method import Method
from sfda.models import SourceModel, import_model
from sfda.models.folder import CONFIG
from sfda.modules.driver import StepModule


class AdaptationModule(StepModule):
    """Adapts a source model, in place, to the images that it is fitted on.

    Args:
        source: A model folder, a SourceModel, a file of weights, or a timm hub name.
        score_source: Also score the unadapted model on the same images. This takes one more
            frozen pass, unless the method makes one anyway.
        at_new_domain: In a stream of domains in turn, whether all state carries on or starts again.
        network: What a file of weights belongs to, or a folder's custom network: a timm name,
            torchvision:NAME, or my_file.MyNet.
        class_names: For a file of weights, the classes in the order of its outputs: a list, a text
            file, or a standard order such as office31.
        image_size: The side of the network's input, instead of the model's own.
        mean: Subtracted from each channel of a [0, 1] image, likewise.
        std: Divides each channel, likewise.
    """

    def __init__(
        self,
        source: str | SourceModel,
        score_source: bool = True,
        at_new_domain: Literal["carry_on", "reset"] = "carry_on",
        network: str | None = None,
        class_names: list[str] | str | None = None,
        image_size: int | None = None,
        mean: list[float] | float | None = None,
        std: list[float] | float | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.method = Method(**options)
        if at_new_domain not in ("carry_on", "reset"):
            raise InputError(f"at_new_domain must be carry_on or reset, got {at_new_domain!r}.")
        self.score_source, self.resets = score_source, at_new_domain == "reset"
        self.folder: Path | None = None
        if isinstance(source, SourceModel):
            if any(value is not None for value in (network, class_names, image_size, mean, std)):
                raise InputError("A SourceModel has its network, class names and preprocessing.")
            model = source
        elif isinstance(source, str | Path):
            preprocessing = {"image_size": image_size, "mean": mean, "std": std}
            model = import_model(source, network, class_names, **preprocessing)
            self.folder = Path(source) if Path(source, CONFIG).is_file() else None
        else:
            raise InputError(f"Expected a SourceModel, got {type(source).__name__}: wrap it.")
        # Not a child: the Adapter will hold it, and a checkpoint should name each weight once.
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
        adapter = Adapter(self.model, score_source=self.score_source, **placement, **options)
        if self.resets:
            if not (isinstance(loader, StreamLoader) and loader.takes_turns):
                raise InputError("A reset at each domain needs --data.domains, in turn.")
            if offline or adapter.surveyors(0):
                raise InputError("This method reads all images at once: fit each domain by itself.")
            adapter.mark_start()  # Now, ahead of any checkpoint that Lightning loads.
        return adapter

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.resets and batch_idx and batch_idx == self._domain_batches(batch_idx).start:
            self.adapter.reset()

    def frozen_adapter(self, **placement: Any) -> Adapter:
        names = ("predictor", "threshold", "memories")
        options = placement | {name: getattr(self.method, name) for name in names}
        if self.folder is None:
            return Adapter(self.model, **options)
        return Adapter.load(self.folder, self.model, **options)

    def _progress_after(self, batches: int) -> float:
        if not self.resets:
            return super()._progress_after(batches)
        domain = self._domain_batches(batches - 1)  # Schedules start again too.
        return (batches - domain.start) / len(domain)

    def _domain_batches(self, batch_idx: int) -> range:
        loader = self.trainer.train_dataloader
        assert isinstance(loader, StreamLoader)
        return loader.domain_batches(batch_idx)

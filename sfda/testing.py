"""The contract that every component keeps. ``check_component(MyLabeler)`` runs it on yours."""

import inspect
import pkgutil
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from sfda._utils.randomness import seeded
from sfda.adapter import Adapter
from sfda.component import Component, Memory, Task
from sfda.losses import CrossEntropyLoss, Loss, Weighting
from sfda.models import Architecture, SourceModel
from sfda.predictors import Predictor
from sfda.pseudo_labelers import PseudoLabeler
from sfda.types import Batch, Outputs, PseudoLabels, Step

Make = Callable[[], Component]

CLASSES, BATCH, SAMPLES = 4, 16, 49


def discover() -> list[type[Component]]:
    """Every labeler, loss, weighting, predictor and memory that sfda defines."""
    found = []
    for name in ("pseudo_labelers", "losses", "predictors", "memory"):
        package = import_module(f"sfda.{name}")
        for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            members = inspect.getmembers(import_module(info.name), inspect.isclass)
            found += [kind for _, kind in members if kind.__module__ == info.name]
    return [kind for kind in found if issubclass(kind, Component) and not inspect.isabstract(kind)]


def check_component(make: Make) -> None:
    """Run a component inside the real step, and raise AssertionError where it breaks the contract.

    - It stays finite on saturated logits, on a batch of one, and with nothing selected.
    - All that it remembers is in its ``state_dict``.
    - A loss term alone moves the model's weights.
    - A predictor gives an image the same answer alone as in a batch.

    Args:
        make: Gives a new instance; a class will do.
    """
    for case, logit_scale, selects in [
        ("ordinary batches", 5.0, True),
        ("saturated logits", 1e5, True),
        ("an empty selection", 5.0, False),
    ]:
        adapter = _adapter(make, logit_scale, selects)
        for batch in _batches():
            _expect_finite(adapter, _step(adapter, batch), case, len(batch.ids))
    _check_state(make)
    if isinstance(make(), Loss):
        _check_loss(make)
    if isinstance(make(), Predictor):
        _check_predictor(make)


class _Script(PseudoLabeler):
    """Cycles through the classes and unknown, and asks for the memory under test."""

    def __init__(self, selects: bool, asks: bool) -> None:
        super().__init__()
        self.selects, self.asks = selects, asks

    def setup(self, task: Task) -> None:
        if self.asks:
            task.memory("tested", Memory)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        return PseudoLabels(outputs.ids % (CLASSES + 1), (outputs.ids % 7 < 6) & self.selects)


def _adapter(make: Make, logit_scale: float = 5.0, selects: bool = True) -> Adapter:
    component = make()
    with seeded(0), torch.no_grad():
        architecture = Architecture("small_cnn", bottleneck=32, weight_norm=False)
        model = SourceModel.create(architecture, list("abcd"), image_size=8)
        model.get_parameter("bottleneck.0.weight").mul_(30)  # Features of about unit size.
        model.head.weight.mul_(logit_scale)
        model.prototypes = torch.randn(CLASSES, model.feature_dim)
    options: dict[str, Any] = {
        "pseudo_labeler": _Script(selects, asks=isinstance(component, Memory)),
        "loss": CrossEntropyLoss(),
    }
    roles: dict[type, dict[str, Any]] = {
        PseudoLabeler: {"pseudo_labeler": component},
        Loss: {"loss": component},
        Weighting: {"weightings": {"tested": component}},
        Predictor: {"predictor": component},
        Memory: {"memories": {"tested": component}},
    }
    options |= next(role for base, role in roles.items() if isinstance(component, base))
    adapter = Adapter(
        model, in_place=True, num_samples=SAMPLES, offline=True, lr=0.01, clip_norm=1.0, **options
    )
    with torch.no_grad():  # Away from any copy, so that a pull towards one has a gradient.
        model.get_parameter("bottleneck.0.weight").mul_(1.1)
    if adapter.surveyors(0):
        adapter.survey(adapter.look_over(_batches()), epoch=0, progress=0.0)
    return adapter


def _batches() -> list[Batch]:
    """Three full batches, and one of a single image."""
    images = torch.rand(SAMPLES, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [
        Batch(images[ids], ids, ids % (CLASSES + 1)) for ids in torch.arange(SAMPLES).split(BATCH)
    ]


def _step(adapter: Adapter, batch: Batch) -> Step:
    progress = float(batch.ids[-1] + 1) / SAMPLES
    return adapter.adapt(batch, adapter.optimization.optimize, progress=progress)


def _expect(holds: object, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)


def _expect_finite(adapter: Adapter, step: Step, case: str, size: int) -> None:
    values = [*step.prediction, *adapter.state_dict().values()]
    if step.pseudo is not None:
        values += [step.pseudo.weights, step.pseudo.distribution(CLASSES)]
    finite = step.update != "non-finite" and all(value.isfinite().all() for value in values)
    _expect(finite, f"Not finite on {case}, in a batch of {size}.")


def _check_state(make: Make) -> None:
    first, second, batches = _adapter(make), _adapter(make), _batches()
    for batch in batches[:2]:
        _step(first, batch)
    with TemporaryDirectory() as folder:
        first.save_state(Path(folder) / "state")
        second.load_state(Path(folder) / "state")
    ends = []
    for adapter in (first, second):
        step = _step(adapter, batches[2])
        ends.append([*step.prediction, *adapter.state_dict().values()])
    same = all(torch.equal(*pair) for pair in zip(*ends, strict=True))
    _expect(same, "It behaves differently after its state_dict is loaded: keep state in buffers.")


def _check_loss(make: Make) -> None:
    adapter = _adapter(make)
    before = [weight.clone() for weight in adapter.model.parameters()]
    steps = [_step(adapter, batch) for batch in _batches()]
    moved = not all(map(torch.equal, before, adapter.model.parameters()))
    _expect(moved, "The loss alone does not move the model's weights.")

    # The step may skip a batch without a selection, but beside another term it does not.
    outputs = steps[0].outputs.map(lambda values: values.clone().requires_grad_())
    nothing = PseudoLabels(torch.zeros(BATCH, dtype=torch.long), torch.zeros(BATCH))
    loss: Tensor = adapter.losses["main"](outputs.with_views(augmented=outputs), nothing)
    if loss.requires_grad:
        loss.backward()
    values = [loss, outputs.logits.grad, outputs.features.grad]
    finite = all(value.isfinite().all() for value in values if value is not None)
    _expect(finite, "Not finite on an empty selection.")


def _check_predictor(make: Make) -> None:
    adapter, batches = _adapter(make), _batches()
    for batch in batches[:2]:
        _step(adapter, batch)
    together = adapter.predict(batches[2].images)
    alone = torch.cat([adapter.predict(image[None]).unknown_score for image in batches[2].images])
    same = torch.allclose(together.unknown_score, alone, atol=1e-3)
    _expect(same, "It scores an image differently alone and in a batch.")

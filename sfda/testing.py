"""The contract that every component keeps. ``check_component(MyLabeler)`` runs it on yours."""

import inspect
import pkgutil
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from sfda._utils.randomness import seeded
from sfda.adapter import Adapter
from sfda.component import Component, Memory, Task
from sfda.engine.registry import set_up
from sfda.losses import CrossEntropyLoss, Loss, Weighting
from sfda.models import Architecture, SourceModel
from sfda.predictors import Predictor
from sfda.pseudo_labelers import PseudoLabeler
from sfda.types import Batch, Outputs, PseudoLabels, Step

Make = Callable[[], Component]

CLASSES, BATCH, SAMPLES = 4, 16, 49
ROLES: dict[type[Component], str] = {
    PseudoLabeler: "pseudo_labeler",
    Loss: "loss",
    Weighting: "weightings",
    Predictor: "predictor",
    Memory: "memories",
}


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
    - It leaves the outputs that it reads unchanged.
    - All that it remembers is in its ``state_dict``.
    - What it declares to save work (``preselect``, ``rows``) changes no gradient.
    - A loss term alone moves the model's weights.
    - A predictor gives valid labels and scores, the same for an image alone as in a batch. It
      changes no state in ``forward``, never rejects at a threshold of 1, and can be saved.

    Args:
        make: Gives a new instance; a class will do.
    """
    component = make()
    roles = ", ".join(base.__name__ for base in ROLES)
    _expect(isinstance(component, tuple(ROLES)), f"{component!r} is none of {roles}.")
    checks: dict[str, Callable[[Make], None]] = {
        "on ordinary batches": _check_steps,
        "on saturated logits": partial(_check_steps, logit_scale=1e5),
        "on an empty selection": partial(_check_steps, selects=False),
        "after its state_dict is loaded": _check_state,
    }
    if isinstance(component, PseudoLabeler | Loss):
        checks["with its shortcuts turned off"] = _check_shortcuts
    if isinstance(component, Loss):
        checks["as the only loss term"] = _check_moves
        checks["beside another term, on an empty selection"] = _check_empty_selection
    if isinstance(component, Predictor):
        checks["when frozen"] = _check_frozen
        checks["at a threshold of 1"] = _check_threshold
    for case, check in checks.items():
        try:
            check(make)
        except Exception as error:
            cause = error if type(error) is AssertionError else f"{type(error).__name__}: {error}"
            raise AssertionError(f"{type(component).__name__} fails {case}. {cause}") from error


def prepared[C: Component](
    component: C, num_classes: int = 2, feature_dim: int = 2, **memories: Memory
) -> C:
    """Set a component up for ``Outputs.of`` with these sizes, in an example or a unit test.

    The classifier's weights are the first axes of the feature space. Hooks are yours to call.
    """
    names = [str(label) for label in range(num_classes)]
    with seeded(0):
        model = SourceModel.create(Architecture("small_cnn", feature_dim, False), names, 8)
        model.prototypes = torch.nn.init.eye_(model.head.weight).detach()
        model.feature_mean, model.feature_covariance = _unit_gaussian(feature_dim)
        set_up(component, model, **memories)
    return component


class _Script(PseudoLabeler):
    """Cycles through the classes and unknown, and asks for the memory under test."""

    def __init__(self, selects: bool, asks: bool) -> None:
        super().__init__()
        self.selects, self.asks = selects, asks

    def setup(self, task: Task) -> None:
        if self.asks:
            task.memory("tested", Memory)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        return PseudoLabels(outputs.ids % (CLASSES + 1), self.preselect(outputs.ids, None))

    def preselect(self, ids: Tensor, teacher: Outputs | None) -> Tensor:
        return (ids % 7 < 6) & self.selects


@cache
def _model(logit_scale: float) -> SourceModel:
    with seeded(0), torch.no_grad():
        architecture = Architecture("small_cnn", bottleneck=32, weight_norm=False)
        model = SourceModel.create(architecture, list("abcd"), image_size=8)
        model.get_parameter("bottleneck.0.weight").mul_(30)  # Features of about unit size.
        model.head.weight.mul_(logit_scale)
        model.prototypes = torch.randn(CLASSES, model.feature_dim)
        model.feature_mean, model.feature_covariance = _unit_gaussian(model.feature_dim)
    return model


def _unit_gaussian(width: int) -> tuple[Tensor, Tensor]:
    return torch.zeros(width), torch.eye(width)


def _adapter(make: Make, logit_scale: float = 5.0, selects: bool = True, **options: Any) -> Adapter:
    component = make()
    role = next(name for base, name in ROLES.items() if isinstance(component, base))
    options |= {
        "pseudo_labeler": _Script(selects, asks=isinstance(component, Memory)),
        "loss": CrossEntropyLoss(),
        role: {"tested": component} if role in ("weightings", "memories") else component,
    }
    settings: dict[str, Any] = {"offline": True, "lr": 0.01, "clip_norm": 1.0, "score_source": True}
    adapter = Adapter(
        _model(logit_scale), in_place=False, num_samples=SAMPLES, **settings, **options
    )
    with torch.no_grad():  # Away from any copy, so that a pull towards one has a gradient.
        adapter.model.get_parameter("bottleneck.0.weight").mul_(1.1)
    adapter.survey(adapter.full_dataset_pass(_batches()), epoch=0, progress=0.0)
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


def _check_steps(make: Make, logit_scale: float = 5.0, selects: bool = True) -> None:
    adapter = _adapter(make, logit_scale, selects)
    for batch in _batches():
        with torch.no_grad():
            logits, features, _ = adapter.model(batch.images)
        step, where = _step(adapter, batch), f"in a batch of {len(batch.ids)}"
        values = [*step.prediction, *adapter.state_dict().values()]
        if step.pseudo is not None:
            values += [step.pseudo.weights, step.pseudo.distribution(CLASSES)]
        finite = step.update != "non-finite" and all(value.isfinite().all() for value in values)
        _expect(finite, f"A value is not finite {where}.")
        same = _close(step.outputs.logits, logits) and _close(step.outputs.features, features)
        _expect(same, "It changes `outputs` in place, and other components read them too.")
        labels, *scores = step.prediction
        _expect(torch.equal(labels, labels.clamp(0, CLASSES)), f"A label is outside 0..K {where}.")
        in_range = all(_close(score, score.clamp(0, 1)) for score in scores)
        _expect(in_range, f"A confidence or an unknown score is outside [0, 1] {where}.")


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-6)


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
    _expect(same, "It behaves differently: keep state in buffers, and draw from `outputs.rng`.")


def _check_shortcuts(make: Make) -> None:
    quick, plain = _adapter(make), _adapter(make)
    plain.plan.selected_only, plain.plan.trains_clean_view = False, True
    for batch in _batches()[:2]:
        same = _close(_gradient(quick, batch), _gradient(plain, batch))
        _expect(same, "The gradient differs: see `preselect`, `rows` and `trains_plain_view`.")


def _gradient(adapter: Adapter, batch: Batch) -> Tensor:
    """The gradient of a step that makes no update."""
    weights = adapter.optimization.weights
    found = [torch.zeros_like(weight) for weight in weights]

    def differentiate(loss: Tensor) -> bool:
        found[:] = torch.autograd.grad(loss, weights, materialize_grads=True)
        return False

    adapter.adapt(batch, differentiate)
    return torch.cat([gradient.flatten() for gradient in found])


def _check_moves(make: Make) -> None:
    adapter = _adapter(make)
    before = [weight.clone() for weight in adapter.model.parameters()]
    for batch in _batches():
        _step(adapter, batch)
    moved = not all(map(torch.equal, before, adapter.model.parameters(), strict=True))
    _expect(moved, "It does not move the model's weights.")


def _check_empty_selection(make: Make) -> None:
    """The step may skip a batch without a selection, but beside another term it does not."""
    adapter, read = _adapter(make), []
    term = adapter.losses["main"]
    term.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    for batch in _batches():
        if not read:
            _step(adapter, batch)
    outputs = read[0].map(lambda values: values.detach().clone().requires_grad_())
    loss = term(outputs, PseudoLabels(0 * outputs.ids, torch.zeros(len(outputs.ids))))
    if loss.requires_grad:
        loss.backward()
    views = outputs, *outputs.views.values()
    values = [loss, *(part.grad for view in views for part in (view.logits, view.features))]
    finite = all(value.isfinite().all() for value in values if value is not None)
    _expect(finite, "A value is not finite.")


def _check_frozen(make: Make) -> None:
    adapter, batches = _adapter(make), _batches()
    for batch in batches[:2]:
        _step(adapter, batch)
    images, before = batches[2].images, deepcopy(adapter.state_dict())
    together = adapter.predict(images)
    alone = torch.cat([adapter.predict(image).unknown_score for image in images])
    unchanged = all(map(torch.equal, before.values(), adapter.state_dict().values(), strict=True))
    _expect(unchanged, "Its `forward` changes state: do that in `observe`.")
    same = torch.allclose(together.unknown_score, alone, atol=1e-3)
    _expect(same, "It scores an image differently alone and in a batch.")
    with TemporaryDirectory() as folder:
        adapter.save(folder)
        loaded = Adapter.load(folder, predictor=make()).predict(images)  # type: ignore[arg-type]
    _expect(loaded.unknown_score.isfinite().all(), "Saved and loaded, its scores are not finite.")


def _check_threshold(make: Make) -> None:
    adapter = _adapter(make, threshold=1.0)
    rejects = any((_step(adapter, b).prediction.labels == CLASSES).any() for b in _batches())
    _expect(not rejects, "It still rejects: compare its unknown score with `self.threshold`.")

"""What the unadapted model says about the same images."""

from typing import TYPE_CHECKING, Literal

import torch

from sfda.component import Component, Task
from sfda.engine.wiring import Wiring, components_in
from sfda.memory import FrozenSource
from sfda.predictors import EntropyPredictor
from sfda.types import Outputs, Prediction

if TYPE_CHECKING:
    from sfda.engine.core import Stepper

Origin = Literal["student", "survey", "copy"]


class SourceBaseline(Component):
    """The source model's answers, from the cheapest place that has them.

    Args:
        origin: The student, if it never changes; the frozen pass before the first epoch; or a
            frozen copy that runs on every batch.
        threshold: The highest entropy that still gets a class.
    """

    def __init__(self, origin: Origin, threshold: float) -> None:
        super().__init__()
        self.origin = origin
        self.predictor = EntropyPredictor(threshold)
        self.surveys = "once" if origin == "survey" else "never"

    def setup(self, task: Task) -> None:
        if self.origin == "copy":
            self.source = task.memory("source", FrozenSource)
        if self.origin == "survey":
            for name in Prediction._fields:
                dtype = torch.long if name == "labels" else torch.float
                self.register_buffer(name, torch.zeros(task.num_samples or 0, dtype=dtype))

    def survey(self, outputs: Outputs) -> None:
        for name, values in self.predictor(outputs)._asdict().items():
            self.get_buffer(name).copy_(values)

    def forward(self, outputs: Outputs) -> Prediction:
        if self.origin == "survey":
            return Prediction(*(self.get_buffer(name)[outputs.ids] for name in Prediction._fields))
        return self.predictor(outputs.source or outputs)


def baseline_for(step: "Stepper", wiring: Wiring) -> SourceBaseline:
    """Choose the origin and the threshold that suit a step's method, and set the baseline up."""
    method, predictor = step.method, step.predictor
    origin: Origin = "copy"
    if wiring.offline or any(part.surveys != "never" for part in components_in(step)):
        origin = "survey"
    elif not step.plan.trains and method.norm == "frozen" and method.crop == "center":
        origin = "student"
    by_entropy = isinstance(predictor, EntropyPredictor) or predictor.threshold == 1
    threshold = predictor.threshold if by_entropy else None
    baseline = SourceBaseline(origin, 0.5 if threshold is None else threshold)
    wiring.set_up(baseline)
    return baseline

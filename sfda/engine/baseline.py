"""What the unadapted model says about the same images."""

from typing import Literal

import torch

from sfda.component import Component, Task
from sfda.memory import FrozenSource
from sfda.method import Method
from sfda.predictors import EntropyPredictor, Predictor
from sfda.types import Outputs, Prediction

Origin = Literal["student", "survey", "copy"]


class SourceBaseline(Component):
    """The source model's predictions, from the cheapest place that has them.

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
        prediction = self.predictor(outputs)
        for name, values in prediction._replace(labels=prediction.argmax)._asdict().items():
            self.get_buffer(name).copy_(values)

    def forward(self, outputs: Outputs) -> Prediction:
        if self.origin != "survey":
            return self.predictor(outputs.source or outputs)
        classes, confidence, entropy = (self.get_buffer(n)[outputs.ids] for n in Prediction._fields)
        labels = classes.masked_fill(entropy > self.predictor.threshold, outputs.num_classes)
        return Prediction(labels, confidence, entropy, argmax=classes)


def baseline_for(method: Method, predictor: Predictor, surveys: bool) -> SourceBaseline:
    """Choose the origin and the threshold for a method; ``surveys`` if it sees all images first."""
    origin: Origin = "copy"
    if surveys:
        origin = "survey"
    elif not any(method.loss.values()) and method.norm == "frozen" and method.crop == "center":
        origin = "student"
    by_entropy = isinstance(predictor, EntropyPredictor) or predictor.threshold == 1
    threshold = predictor.threshold if by_entropy else None
    return SourceBaseline(origin, 0.5 if threshold is None else threshold)

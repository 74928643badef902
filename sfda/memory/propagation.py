"""Label propagation over the reservoir."""

from typing import Any

from sfda.component import Memory, Task
from sfda.memory.reservoir import Reservoir
from sfda.propagation import Neighbourhood, Settings, Solution


class LabelPropagation(Memory):
    """Spreads the source model's soft labels over a k-nearest-neighbour graph of the "reservoir".

    A shifted classifier is noisy on single images, but images of a class still lie together. This
    memory has no state of its own: its solution is a function of the reservoir's samples.

    Paper: [Iscen et al., 2019](https://arxiv.org/abs/1904.04717).

    Args:
        **settings: The fields of :class:`sfda.propagation.Settings`.

    Example:
        >>> LabelPropagation(neighbours=5).settings.neighbours
        5
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = Settings(**settings)
        self._solved: tuple[object, Solution] | None = None

    def setup(self, task: Task) -> None:
        self.reservoir, self.num_classes = task.memory("reservoir", Reservoir), task.num_classes

    @property
    def solution(self) -> Solution | None:
        """None until the reservoir holds a sample."""
        if not self.reservoir.size:
            return None
        key = self.reservoir.edition, self.reservoir.labels.device
        if self._solved is None or self._solved[0] != key:
            self._solved = None  # Frees the last solution's memory for the next.
            neighbourhood = Neighbourhood.of(self.reservoir.samples, self.settings)
            self._solved = key, Solution.of(neighbourhood, self.num_classes, self.settings)
        return self._solved[1]

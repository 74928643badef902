"""State that components share. The Adapter owns each memory and updates it once per batch."""

from sfda.component import Memory
from sfda.memory.networks import FrozenSource, MeanTeacher
from sfda.memory.prototypes import (
    MovingAveragePrototypes,
    Prototypes,
    RunningMeanPrototypes,
    SourcePrototypes,
)

__all__ = [
    "FrozenSource",
    "MeanTeacher",
    "Memory",
    "MovingAveragePrototypes",
    "Prototypes",
    "RunningMeanPrototypes",
    "SourcePrototypes",
]

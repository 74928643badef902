"""State that components share. The Adapter owns each memory and updates it once per batch."""

from sfda.component import Memory
from sfda.memory.bank import FeatureBank
from sfda.memory.class_bank import ClassBank
from sfda.memory.class_count import ClassCount
from sfda.memory.guide import Guide
from sfda.memory.image_bank import ImageBank
from sfda.memory.key_queue import KeyQueue
from sfda.memory.mixture import GaussianMixture
from sfda.memory.networks import FrozenSource, MeanTeacher, NetworkCopy, TargetStatistics
from sfda.memory.periodic_teacher import PeriodicTeacher
from sfda.memory.propagation import LabelPropagation
from sfda.memory.prototype_split import PrototypeSplit, UnknownPrototypes
from sfda.memory.prototypes import (
    MovingAveragePrototypes,
    Prototypes,
    RunningMeanPrototypes,
    SourcePrototypes,
)
from sfda.memory.reservoir import Reservoir
from sfda.memory.source_pull import SourcePull
from sfda.memory.subspaces import Subspaces
from sfda.memory.teacher_bank import TeacherBank

__all__ = [
    "ClassBank",
    "ClassCount",
    "FeatureBank",
    "FrozenSource",
    "GaussianMixture",
    "Guide",
    "ImageBank",
    "KeyQueue",
    "LabelPropagation",
    "MeanTeacher",
    "Memory",
    "MovingAveragePrototypes",
    "NetworkCopy",
    "PeriodicTeacher",
    "PrototypeSplit",
    "Prototypes",
    "Reservoir",
    "RunningMeanPrototypes",
    "SourcePrototypes",
    "SourcePull",
    "Subspaces",
    "TargetStatistics",
    "TeacherBank",
    "UnknownPrototypes",
]

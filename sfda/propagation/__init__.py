"""The mathematics of label propagation: ``Samples`` → ``Neighbourhood`` → ``Solution``."""

from sfda.propagation.neighbourhood import Neighbourhood
from sfda.propagation.samples import Samples
from sfda.propagation.settings import Settings
from sfda.propagation.solution import Solution

__all__ = ["Neighbourhood", "Samples", "Settings", "Solution"]

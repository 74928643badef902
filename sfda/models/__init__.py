"""The classifier that is adapted: its network, preprocessing, norm layers and folder."""

from sfda.models.architecture import Architecture
from sfda.models.importing import import_model
from sfda.models.preprocessing import Preprocessing
from sfda.models.source_model import SourceModel

__all__ = ["Architecture", "Preprocessing", "SourceModel", "import_model"]

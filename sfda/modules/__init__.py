"""The LightningModules that drive the step, and the data module that feeds them."""

from sfda.modules.adaptation import AdaptationModule
from sfda.modules.datamodule import ImageDataModule
from sfda.modules.driver import StepModule
from sfda.modules.source_training import SourceTrainingModule

__all__ = ["AdaptationModule", "ImageDataModule", "SourceTrainingModule", "StepModule"]

"""Finding, decoding, ordering and augmenting images."""

from sfda.data.augmentation import Augmentation, JitterAndWarp
from sfda.data.cache import ImageCache
from sfda.data.crop_and_jitter import CropAndJitter
from sfda.data.decoding import decode
from sfda.data.discovery import find_images
from sfda.data.domains import DomainImages, StreamLoader
from sfda.data.image_set import ImageSet
from sfda.data.loader import ImageLoader
from sfda.data.patch_shuffle import PatchShuffle
from sfda.data.pixels import PixelFormat
from sfda.data.rand_augment import RandAugment
from sfda.data.splits import ClassSplit

__all__ = [
    "Augmentation",
    "ClassSplit",
    "CropAndJitter",
    "DomainImages",
    "ImageCache",
    "ImageLoader",
    "ImageSet",
    "JitterAndWarp",
    "PatchShuffle",
    "PixelFormat",
    "RandAugment",
    "StreamLoader",
    "decode",
    "find_images",
]

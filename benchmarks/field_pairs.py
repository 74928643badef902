"""The field suite's pairs of domains, and the ordinary classifiers that are trained on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from sfda import SourceModel
from sfda._utils.randomness import SampleRng, seeded
from sfda.cli.run import Run
from sfda.data import ImageSet, find_images
from sfda.memory.guide import cpu_has_bfloat16
from sfda.models import Architecture

RESNET = "resnet18.tv_in1k"
MOBILENET = "mobilenetv3_small_100.lamb_in1k"
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
EFFICIENTNET = "efficientnet_b0.ra_in1k"
CONVNEXT = "convnext_atto.d2_in1k"
MOBILENET_V2 = "mobilenetv2_100.ra_in1k"
SMALL_CNN = "small_cnn"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # For the presets that train.

# Model-labelled: the ImageNet class of each Office-31 class that has one, and those without.
IN_IMAGENET = {
    "back_pack": 414, "bike": 671, "bike_helmet": 518, "bookcase": 453, "bottle": 898,
    "desk_lamp": 846, "desktop_computer": 527, "file_cabinet": 553, "keyboard": 508,
    "laptop_computer": 620, "mobile_phone": 487, "monitor": 664, "mouse": 673, "mug": 504,
    "pen": 418, "phone": 528, "printer": 742, "projector": 745, "ring_binder": 446, "ruler": 769,
    "speaker": 632, "trash_can": 412,
}  # fmt: skip
NOT_IN_IMAGENET = ["calculator", "headphones", "punchers", "scissors", "stapler", "tape_dispenser"]


@dataclass(frozen=True)
class Pair:
    """A source model and its new domain.

    Args:
        source: The folder that the model is trained on. A stock ImageNet model has none.
        target: The folder that streams are drawn from. Without one, they are the other half of the
            source's images, as a cheap camera would have taken them.
        backbone: The network.
        classes: How many of the source's classes the model knows. The seed chooses them.
        recipe: Plain cross-entropy and a linear head, or that of ``sfda fit --config source``.
        untouched: Whether it was set aside before any setting was chosen.
    """

    source: str | None
    target: str | None
    backbone: str
    classes: int
    recipe: Literal["plain", "ours"] = "plain"
    untouched: bool = False


AMAZON, DSLR, WEBCAM = (f"office31/{domain}/images" for domain in ("amazon", "dslr", "webcam"))
PAIRS = {
    "photo-cartoon": Pair("pacs/photo", "pacs/cartoon", MOBILENET, 5),
    "ucm-rsscn7": Pair("aerial/ucm", "aerial/rsscn7", MOBILENET, 14),
    "mnist-mnistm": Pair("digits/mnist", "digits/mnistm", SMALL_CNN, 6),
    "usps-mnist": Pair("digits/usps", "digits/mnist", SMALL_CNN, 6),
    "imagenet-amazon": Pair(None, AMAZON, MOBILENET, 1000),
    "webcam-amazon": Pair(WEBCAM, AMAZON, RESNET, 20),
    "rsscn7-ucm": Pair("aerial/rsscn7", "aerial/ucm", RESNET, 7),
    "sketch-cartoon": Pair("pacs/sketch", "pacs/cartoon", MOBILENET, 2),
    "dslr-amazon": Pair(DSLR, AMAZON, VIT, 20),
    "sketch-photo": Pair("pacs/sketch", "pacs/photo", VIT, 5),
    "mnist-mnistm-ours": Pair("digits/mnist", "digits/mnistm", SMALL_CNN, 7, "ours"),
    "photo-cartoon-ours": Pair("pacs/photo", "pacs/cartoon", RESNET, 5, "ours"),
    "grocery": Pair("grocery/train", "grocery/test", MOBILENET, 60),
    "amazon-webcam": Pair(AMAZON, WEBCAM, EFFICIENTNET, 20),
    "photo-sketch": Pair("pacs/photo", "pacs/sketch", RESNET, 5),
    "cartoon-photo": Pair("pacs/cartoon", "pacs/photo", VIT, 2),
    "mnist-usps": Pair("digits/mnist", "digits/usps", SMALL_CNN, 6, "ours"),
    "imagenet-dslr": Pair(None, DSLR, RESNET, 1000),
    # The six validation pairs.
    "jiangxi-cellavision": Pair("cells/jiangxi", "cells/cellavision", RESNET, 3),
    "cellavision-jiangxi": Pair("cells/cellavision", "cells/jiangxi", MOBILENET_V2, 3),
    "cartoon-sketch": Pair("pacs/cartoon", "pacs/sketch", CONVNEXT, 5),
    "amazon-dslr": Pair(AMAZON, DSLR, MOBILENET_V2, 20),
    "grocery-reversed": Pair("grocery/test", "grocery/train", CONVNEXT, 30),
    "mnistm-usps": Pair("digits/mnistm", "digits/usps", SMALL_CNN, 6),
    # Rules that were not kept were tried on these too.
    "scenes": Pair("intel_scenes/photos", None, RESNET, 4),
    "flowers": Pair("flowers/flickr", None, MOBILENET, 3),
    "waste": Pair("trashnet/photos", None, VIT, 4),
    # None of these images played a part in choosing any setting.
    "resisc-sentinel": Pair("eurosat/resisc", "eurosat/sentinel2", RESNET, 9, untouched=True),
    "sentinel-resisc": Pair("eurosat/sentinel2", "eurosat/resisc", MOBILENET_V2, 7, untouched=True),
    "colon": Pair("colon/train_split", None, EFFICIENTNET, 3, untouched=True),
    "leaves": Pair("plants/plantvillage", None, CONVNEXT, 10, untouched=True),
    "textures": Pair("dtd_textures/photos", None, VIT, 7, untouched=True),
}


def source_model(name: str, root: Path, models: Path, seed: int) -> SourceModel:
    """Load the pair's classifier from below ``models``, after training it if it is not there."""
    pair, folder = PAIRS[name], models / f"{name}-{seed}"
    if not (folder / "model").exists():
        if pair.source is None:
            _stock(pair).save(folder / "model")
        elif pair.recipe == "plain":
            _train(pair, source_images(pair, root, seed)[0], seed).save(folder / "model")
        else:
            _train_by_our_recipe(pair, source_images(pair, root, seed)[0], folder, seed)
    return SourceModel.load(folder / "model")


def source_images(pair: Pair, root: Path, seed: int) -> tuple[ImageSet, ImageSet]:
    """The images of the known classes to train on, and a fifth that is held out."""
    assert pair.source is not None
    random, images = np.random.default_rng(seed), find_images(root / pair.source)
    images = images if pair.target else images.subset(range(0, len(images), 2))
    images = images.only(list(random.permutation(images.class_names)[: pair.classes]))
    held, kept = np.split(random.permutation(len(images)), [len(images) // 5])
    return images.subset(np.sort(kept)), images.subset(held)


def target_images(pair: Pair, root: Path) -> ImageSet:
    images = find_images(root / str(pair.target or pair.source))
    images = images if pair.target else images.subset(range(1, len(images), 2))
    return images if pair.source else images.only([*IN_IMAGENET, *NOT_IN_IMAGENET])


def read_resized(images: ImageSet, model: SourceModel) -> Tensor:
    resize = model.preprocessing.resize
    return torch.cat([resize(images.read(index)[None]) for index in range(len(images))])


def mixed_precision(device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device != "cpu" or cpu_has_bfloat16())


def _stock(pair: Pair) -> SourceModel:
    names = {index: name for name, index in IN_IMAGENET.items()}
    network = timm.create_model(pair.backbone, pretrained=True)
    return SourceModel.wrap(network, [names.get(index, f"n{index}") for index in range(1000)])


def _train(pair: Pair, images: ImageSet, seed: int) -> SourceModel:
    """AdamW on a cosine schedule, with random crops and flips, as a tutorial would have it."""
    names, small = images.class_names, pair.backbone == SMALL_CNN
    steps = 400 if small else min(max(60, 5 * len(names)), 300)
    with seeded(seed):
        architecture = Architecture(pair.backbone, bottleneck=0, weight_norm=False)
        model = SourceModel.create(architecture, names, None if small else 128, not small)
        if small:
            backbone = architecture.build(len(names), None, False)[0]
        else:
            sized = {"img_size": 128} if pair.backbone == VIT else {}
            backbone = timm.create_model(pair.backbone, True, num_classes=0, **sized)
        head = torch.nn.Linear(model.feature_dim, len(names))
        picks = torch.randint(len(images), (steps, 32))
    rate = {SMALL_CNN: 3e-3, MOBILENET: 3e-4}.get(pair.backbone, 1e-4)
    groups = [{"params": backbone.parameters(), "lr": rate}, {"params": head.parameters()}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    pixels, labels = read_resized(images, model), images.labels(names)
    assert labels is not None
    backbone.train().to(memory_format=torch.channels_last)
    for step, rows in enumerate(picks):
        crops = model.preprocessing.crop(pixels[rows], SampleRng(seed, step, rows))
        inputs = (crops / 255 - model.mean) / model.std
        with seeded(seed + step), mixed_precision("cpu"):
            logits = head(backbone(inputs.contiguous(memory_format=torch.channels_last)))
        optimizer.zero_grad()
        F.cross_entropy(logits.float(), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    model.backbone.load_state_dict(backbone.state_dict())
    model.head.load_state_dict(head.state_dict())
    return model


def _train_by_our_recipe(pair: Pair, images: ImageSet, folder: Path, seed: int) -> None:
    listing = folder.with_suffix(".csv")
    rows = zip(images.paths, images.classes, strict=True)
    listing.parent.mkdir(parents=True, exist_ok=True)
    listing.write_text("path,label\n" + "".join(f"{Path(p).resolve()},{c}\n" for p, c in rows))
    length = ["--model.image_size=128", "--data.batch_size=32", "--trainer.max_steps=100"]
    options = [f"--model.backbone={pair.backbone}", f"--seed_everything={seed}", "--report=false"]
    options += ["--trainer.max_epochs=5"] if pair.backbone == SMALL_CNN else length
    Run("fit", [f"--data.path={listing}", f"--run_dir={folder}", *options]).execute()

"""The kinds of stream that users meet, drawn from one pair's images."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from field_pairs import Pair, read_resized, source_images, target_images
from torch import Tensor

from sfda import SourceModel
from sfda.data import ImageSet
from sfda.metrics import Scores, defined
from sfda.types import NO_LABEL, normalized_entropy

LENGTH = 640


class Stream(NamedTuple):
    images: Tensor  # (length, 3, side, side), resized for the model
    labels: Tensor  # (length,): K is unknown, and a blank frame has no label
    batch_size: int = 64

    def take(self, rows: Tensor) -> Stream:
        return self._replace(images=self.images[rows], labels=self.labels[rows])

    def first(self, count: int) -> Stream:
        return self.take(torch.arange(len(self.labels))[:count])

    def then(self, other: Stream) -> Stream:
        return Stream(*(torch.cat(both) for both in zip(self[:2], other[:2], strict=True)))

    def unknown_share(self, num_classes: int) -> float:
        """Among the frames that are not blank."""
        return (self.labels[self.labels != NO_LABEL] == num_classes).float().mean().item()


class Domain:
    """A pair's target images in a seeded order. A fifth is held out of every stream."""

    def __init__(self, pair: Pair, root: Path, model: SourceModel, seed: int) -> None:
        self.model, self.random = model, torch.Generator().manual_seed(seed)
        images = self._read(target_images(pair, root), most=3000)
        if not pair.target:
            images = images._replace(images=self._by_cheap_camera(images.images))
        held, kept = torch.arange(len(images.labels)).tensor_split([len(images.labels) // 5])
        self.held_out, self.pool = images.take(held), images.take(kept)
        self.at_home = self._read(source_images(pair, root, seed)[1]) if pair.source else None

    def streams(self) -> Iterator[tuple[str, Stream]]:
        """Every kind, by name. Call it once: each call draws other streams."""
        labels = self.pool.labels
        classes = self._shuffle(labels[labels < self.model.num_classes].unique())
        half = classes[: (len(classes) + 1) // 2]
        closed, opened = self._mix(classes, 0), self._mix(classes, 0.35)
        yield "closed", closed
        yield "partial", self._mix(half, 0)
        yield "open 35%", opened
        yield "open-partial", self._mix(half, 0.35)
        yield "open 5%", self._mix(classes, 0.05)
        yield "long tail", self._long_tail(classes)
        yield "sorted", closed.take(closed.labels.argsort(stable=True))
        yield "one class", self._mix(classes[:1], 0)
        bursts = closed.take(torch.arange(len(closed.labels))[: LENGTH // 8].repeat_interleave(8))
        yield "bursts", bursts
        yield "near-duplicates", bursts._replace(images=self._jitter(bursts.images))
        yield "first 64", closed.first(64)
        yield "first 128, open", opened.first(128)
        yield "batch size 1", closed.first(128)._replace(batch_size=1)
        unknown = (labels == self.model.num_classes).nonzero()[: LENGTH // 2, 0]
        yield "only unknown", self.pool.take(unknown)
        yield "blank frames", self._with_blanks(opened)
        if self.at_home:
            yield "no shift", self.at_home
            yield "change of domain", self.at_home.then(closed.first(LENGTH // 2))

    def _read(self, images: ImageSet, most: int = LENGTH // 2) -> Stream:
        images = images.subset(self._shuffle(torch.arange(len(images)))[:most].tolist())
        labels = images.labels(self.model.class_names)
        assert labels is not None
        return Stream(read_resized(images, self.model), labels)

    def _mix(self, classes: Tensor, share: float) -> Stream:
        """Images of these classes with that share of unknown ones, as many as there are."""
        known = self._shuffle(torch.isin(self.pool.labels, classes).nonzero()[:, 0])
        unknown = self._shuffle((self.pool.labels == self.model.num_classes).nonzero()[:, 0])
        length = min(LENGTH, len(known) / (1 - share), len(unknown) / max(share, 1e-9))
        rows = [known[: round(length * (1 - share))], unknown[: round(length * share)]]
        return self.pool.take(self._shuffle(torch.cat(rows)))

    def _long_tail(self, classes: Tensor) -> Stream:
        shares = 0.05 ** torch.linspace(0, 1, len(classes))
        members = [(self.pool.labels == label).nonzero()[:, 0] for label in classes]
        most = min(LENGTH / shares.sum(), max(map(len, members)))
        rows = [own[: int(most * share) + 1] for own, share in zip(members, shares, strict=True)]
        return self.pool.take(self._shuffle(torch.cat(rows)))

    def _jitter(self, images: Tensor) -> Tensor:
        """Video frames: shifted by up to 3%, a little lighter or darker, and with sensor noise."""
        moves = torch.eye(2, 3).repeat(len(images), 1, 1)
        moves[:, :, 2] = 0.12 * (torch.rand(len(images), 2, generator=self.random) - 0.5)
        grid = F.affine_grid(moves, list(images.shape), align_corners=False)
        moved = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
        gain = 0.95 + 0.1 * torch.rand(len(images), 1, 1, 1, generator=self.random)
        noise = 2 * torch.randn(images.shape, generator=self.random)
        return (moved * gain + noise).clamp(0, 255).round().to(torch.uint8)

    def _by_cheap_camera(self, images: Tensor) -> Tensor:
        """Half the resolution, a warm cast, less contrast, and sensor noise."""
        small = F.interpolate(images.float(), scale_factor=0.5, mode="bilinear", antialias=True)
        small = 20 + small * torch.tensor([0.85, 0.78, 0.68]).view(3, 1, 1)
        small += 3 * torch.randn(small.shape, generator=self.random)
        blurred = F.interpolate(small, images.shape[2:], mode="bilinear")
        return blurred.clamp(0, 255).round().to(torch.uint8)

    def _with_blanks(self, stream: Stream) -> Stream:
        """A third of the frames are black but for sensor noise."""
        stream = stream.first(2 * LENGTH // 3)
        shape = len(stream.labels) // 2, *stream.images.shape[1:]
        black = torch.randint(3, shape, generator=self.random, dtype=torch.uint8)
        both = stream.then(Stream(black, torch.full(shape[:1], NO_LABEL)))
        return both.take(self._shuffle(torch.arange(len(both.labels))))

    def _shuffle(self, values: Tensor) -> Tensor:
        return values[torch.randperm(len(values), generator=self.random)]


def score(predicted: Tensor, labels: Tensor, num_classes: int) -> float:
    """The H-score if there are known and unknown images, else the accuracy. In percent."""
    scores = defined(Scores(num_classes)(predicted, labels))
    return 100 * scores.get("h_score", scores["accuracy"])


def unadapted(logits: Tensor, labels: Tensor) -> Tensor:
    """The argmax. Only where images are unknown does it reject, above an entropy of 0.5."""
    num_classes = logits.shape[1]
    rejected = (normalized_entropy(logits) > 0.5) & (labels == num_classes).any()
    return logits.argmax(dim=1).masked_fill(rejected, num_classes)


def rejecting_only_if_open(options: dict, stream: Stream, num_classes: int) -> dict:
    """A method's options, with the unadapted model's advantage of knowing when to reject."""
    if not stream.unknown_share(num_classes):
        return options | {"threshold": 1}
    return options | ({"threshold": 0.5} if options["predictor"].threshold == 1 else {})

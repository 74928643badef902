"""RoTTA's memory of target images."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sfda._utils.errors import InputError, check_range
from sfda.component import Memory, Task
from sfda.memory.networks import MeanTeacher, NetworkCopy
from sfda.types import Batch, Outputs

FREE = -1


class ImageBank(Memory):
    """Recent images that the teacher is sure of, balanced over its classes, for a view to replay.

    An image's badness is sigmoid(age / capacity) + H(p′) / log K, where its age counts the images
    since it arrived. A class may grow while it has under capacity / K images: into a free slot, or
    else into that of the worst image of the largest classes. A full class gives up its own worst.
    An image is only ever replaced by a better one.

    It holds the images themselves, and so does a saved state or a checkpoint.

    Paper: [RoTTA](https://arxiv.org/abs/2303.13899).

    Args:
        capacity: The number of slots.

    Example:
        >>> from dataclasses import replace
        >>> from sfda.testing import prepared
        >>> bank = prepared(ImageBank(capacity=2))
        >>> outputs = Outputs.of(torch.tensor([[1.0, 0.0], [9.0, 0.0], [0.0, 1.0]]))
        >>> outputs = replace(outputs.with_views(teacher=outputs), images=torch.rand(3, 3, 8, 8))
        >>> bank.observe(outputs)
        >>> bank.replay().ids.tolist()
        [1, 2]
    """

    reads_images = True

    images: Tensor  # (capacity, 3, H, W)
    ids: Tensor  # (capacity,)
    classes: Tensor  # (capacity,), FREE for an empty slot
    entropy: Tensor  # (capacity,)
    ages: Tensor  # (capacity,)

    def __init__(self, capacity: int = 64) -> None:
        super().__init__()
        self.capacity = int(check_range("capacity", capacity, 1, 4096))

    def setup(self, task: Task) -> None:
        if not all(shape := task.model.preprocessing.shape):
            raise InputError(
                "An ImageBank stores images of one size: give the model an image_size."
            )
        self.teacher = task.memory("teacher", NetworkCopy, MeanTeacher)
        self.per_class = self.capacity / task.num_classes
        self.register_buffer("images", torch.zeros(self.capacity, 3, *shape))
        self.register_buffer("ids", torch.zeros(self.capacity, dtype=torch.long))
        self.register_buffer("classes", torch.full((self.capacity,), FREE))
        self.register_buffer("entropy", torch.zeros(self.capacity))
        self.register_buffer("ages", torch.zeros(self.capacity, dtype=torch.long))

    def observe(self, outputs: Outputs) -> None:
        assert outputs.images is not None
        teacher, records = outputs.views["teacher"], (self.classes, self.entropy, self.ages)
        # Each arrival depends on the one before, so they are placed on the host.
        classes, entropy, ages = placed = [record.cpu().numpy().copy() for record in records]
        arrivals = zip(teacher.logits.argmax(dim=1).tolist(), teacher.entropy.tolist(), strict=True)
        rows: dict[int, int] = {}
        for row, (label, own_entropy) in enumerate(arrivals):
            badness = np.where(classes == FREE, np.inf, self._badness(ages, entropy))
            slot = int(np.where(self._open_to(label, classes), badness, -np.inf).argmax())
            if badness[slot] > self._badness(0, own_entropy):
                classes[slot], entropy[slot], ages[slot], rows[slot] = label, own_entropy, 0, row
            ages += 1
        for record, values in zip(records, placed, strict=True):
            record.copy_(torch.from_numpy(values))
        slots, entered = list(rows), list(rows.values())
        self.images[slots], self.ids[slots] = outputs.images[entered], outputs.ids[entered]

    def replay(self) -> Batch:
        return Batch(self.images[self.classes != FREE], self.ids[self.classes != FREE])

    def timeliness(self) -> Tensor:
        """sigmoid(−age / capacity) for each image of ``replay``."""
        return (-self.ages[self.classes != FREE] / self.capacity).sigmoid()

    def forget_images(self) -> str | None:
        for buffer in self.buffers():
            buffer.zero_()
        self.classes.fill_(FREE)
        return "the stored images"

    def _badness(self, age: NDArray | int, entropy: NDArray | float) -> NDArray | float:
        return 1 / (1 + np.exp(-age / self.capacity)) + entropy

    def _open_to(self, label: int, classes: NDArray) -> NDArray:
        """Mask the slots that an image of this class may take."""
        if (classes == label).sum() >= self.per_class:
            return classes == label
        if FREE in classes:
            return classes == FREE
        sizes = np.bincount(classes)[classes]
        return sizes == sizes.max()

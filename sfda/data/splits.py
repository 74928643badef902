"""Category shifts: which classes the source and the target each hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sfda._utils.errors import InputError, check_range
from sfda.models.class_orders import class_order

Domain = Literal["source", "target"]


@dataclass(frozen=True)
class ClassSplit:
    """Cuts an ordered list of class names as the literature does.

    The shared classes come first and the source-private ones next; the target-private ones are
    the last. Without private classes the shift is closed, with those of the source partial, with
    those of the target open, and with both open-partial.

    Args:
        shared: How many classes both domains hold.
        source_private: How many only the source holds.
        target_private: How many only the target holds. These are the unknown ones.
        order: The class names to cut, or a standard order such as office31. By default, the
            data's in sorted order.

    Example:
        >>> split = ClassSplit(shared=2, source_private=1, target_private=1)
        >>> split.classes("source", "abcde"), split.classes("target", "abcde")
        (['a', 'b', 'c'], ['a', 'b', 'e'])
    """

    shared: int
    source_private: int = 0
    target_private: int = 0
    order: list[str] | str | None = None

    def classes(self, domain: Domain, found: Sequence[str]) -> list[str]:
        """The names that ``domain`` keeps, given the sorted names ``found`` in its data."""
        order = class_order(self.order or list(found))
        sizes = (self.shared, self.source_private, self.target_private)
        if sum(check_range("A split's class count", size) for size in sizes) > len(order):
            raise InputError(f"The split needs {sum(sizes)} classes, but there are {len(order)}.")
        if domain == "source":
            return order[: self.shared + self.source_private]
        return order[: self.shared] + order[len(order) - self.target_private :]

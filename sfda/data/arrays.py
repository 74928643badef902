"""CIFAR-10-C and CIFAR-100-C, which keep all images of a corruption in one array."""

from pathlib import Path

from sfda._utils.errors import InputError, check_range
from sfda.data.benchmarks import where_to_get
from sfda.data.decoding import ROW_MARK, open_array
from sfda.data.image_set import ImageSet
from sfda.models.class_orders import ClassOrder, class_order

LABELS = "labels.npy"
SEVERITIES = 5


def read_corruption(file: Path, severity: int, order: ClassOrder | None = None) -> ImageSet:
    """Take one fifth of ``CORRUPTION.npy``. An image's path is ``FILE#ROW``."""
    check_range("severity", severity, 1, SEVERITIES)
    hint = where_to_get(str(file)) or where_to_get("CIFAR-10-C")
    try:
        pixels, labels = (open_array(str(path)) for path in (file, file.with_name(LABELS)))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {file} with its {LABELS}: {error}.{hint}") from error
    is_images = pixels.ndim == 4 and pixels.shape[3] == 3 and pixels.dtype == "uint8"
    is_labels = labels.shape == pixels.shape[:1] and labels.dtype.kind in "iu" and labels.size
    if not (is_images and is_labels) or len(pixels) % SEVERITIES:
        raise InputError(
            f"{file} must hold five severities as uint8 (5·N, H, W, 3) and {LABELS} their 5·N "
            f"labels, not {pixels.dtype} {pixels.shape} and {labels.dtype} {labels.shape}."
        )
    names = class_order(order or ("cifar100" if labels.max() >= 10 else "cifar10"))
    for label in (labels.min(), labels.max()):
        check_range(f"A label in {LABELS}", int(label), 0, len(names) - 1)
    size = len(pixels) // SEVERITIES
    rows = range((severity - 1) * size, severity * size)
    paths = [f"{file}{ROW_MARK}{row}" for row in rows]
    return ImageSet(paths, [names[label] for label in labels[rows].tolist()])

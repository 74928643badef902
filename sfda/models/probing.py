"""Running a network of which nothing is known, to learn what it takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda.models.preprocessing import Size, pair

USUAL_SIZES = (32, 64, 224, 28, 96, 128, 256, 299, 384, 448, 512)
ROUNDING = 1e-4  # The relative error that float32 may gather along a network.


def find_inputs(network: nn.Module, image_size: Size | None, channels: int | None) -> Tensor:
    """Two random images that the network runs on."""
    sizes: Iterable[Size] = [image_size] if image_size else (*USUAL_SIZES, *range(8, 129))
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    # A grey network is tried with one channel first, so that it fails fast on a wrong size.
    depths = [channels] if channels else (1, 3) if first and first.in_channels == 1 else (3, 1)
    errors = []
    for depth, size in product(depths, sizes):
        if not (error := _error_on(network, inputs := random_images(depth, size))):
            return inputs
        errors.append(error)
    tried = "{}×{} images".format(*pair(image_size)) if image_size else "any square that was tried"
    raise InputError(
        f"{type(network).__name__} does not run on {tried}. Give its image_size. ({errors[0]})"
    )


def only_size(network: nn.Module, inputs: Tensor) -> int | None:
    """The side of ``inputs``, if the network takes neither one pixel more nor one less."""
    _, channels, _, size = inputs.shape
    errors = (_error_on(network, random_images(channels, size + step)) for step in (1, -1))
    return size if all(errors) else None


def random_images(channels: int, size: Size, count: int = 2) -> Tensor:
    return torch.rand(count, channels, *pair(size), generator=torch.Generator().manual_seed(0))


def agree(found: Tensor, expected: Tensor, slack: Tensor | float = 0) -> bool:
    """Equal but for rounding, whatever their scale."""
    tolerance = ROUNDING * expected.abs().max() + slack
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance)


def reproduces(
    run: Callable[[Tensor], Sequence[Tensor]], inputs: Tensor, expected: Sequence[Tensor]
) -> bool:
    """Whether a network gives the outputs that were computed with other kernels.

    An ill-conditioned network magnifies its first layers' rounding, at times to several percent.
    So the outputs may also differ by about as much as rounding the inputs moves them.
    """
    found = run(inputs.clone())
    if all(map(agree, found, expected, strict=True)):
        return True
    noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0))
    nudged = run(inputs.clone().mul_(1 + ROUNDING * noise))
    slacks = (2 * (moved - own).abs().max() for moved, own in zip(nudged, found, strict=True))
    return all(map(agree, found, expected, slacks, strict=True))


def tensors_in(returned: Any) -> Iterator[Tensor]:
    """The tensors that a network returned, alone or in containers. One named logits comes first."""
    if isinstance(returned, Tensor):
        yield returned
    elif isinstance(returned, Mapping):
        yield from tensors_in([returned[k] for k in sorted(returned, key=lambda k: k != "logits")])
    elif isinstance(returned, tuple | list):
        for part in returned:
            yield from tensors_in(part)


@torch.no_grad()
def _error_on(network: nn.Module, inputs: Tensor) -> str | None:
    try:
        returned = network(inputs.clone())
    except InputError:
        raise
    except (RuntimeError, ValueError, AssertionError, TypeError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    # On a wrong size, x.view(-1, 784) does not fail: it makes more rows.
    has_rows = any(output.shape[:1] == inputs.shape[:1] for output in tensors_in(returned))
    return None if has_rows else "It does not return one row for each image."

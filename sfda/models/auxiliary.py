"""Auxiliary heads, which only training runs. Files often lack them, or hold stale ones."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from sfda._utils.errors import InputError

AUXILIARY = re.compile(r"(?i)(?:[^.]+\.)*?(?:[^.]*_)?aux[^.]*(?=\.)")
"""Matches the start of a key, up to a module such as AuxLogits, aux1 or head_aux."""


def fit_auxiliary_heads(
    network: nn.Module, weights: Mapping[str, Tensor], keep_own: bool = False
) -> dict[str, Tensor]:
    """Make ``network``, which is changed, and ``weights`` agree on their auxiliary heads.

    Where they differ, the network only stores the head: that of the weights or, with ``keep_own``,
    its own. So an export has the keys that the user's class expects.

    Returns:
        The weights to load.
    """
    own, weights = network.state_dict(), dict(weights)
    modules = dict(network.named_modules(remove_duplicate=False))
    for name in sorted({found[0] for key in [*own, *weights] if (found := AUXILIARY.match(key))}):
        mine, theirs = (under(f"{name}.", state) for state in (own, weights))
        parent, _, child = name.rpartition(".")
        if _shapes(mine) == _shapes(theirs) or parent not in modules:
            continue
        kept = mine if keep_own else theirs
        setattr(modules[parent], child, _Stored(name, kept))
        weights = {key: weights[key] for key in weights if not key.startswith(f"{name}.")}
        weights |= {f"{name}.{key}": tensor for key, tensor in kept.items()}
    return weights


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: t.shape for key, t in weights.items() if not key.endswith("num_batches_tracked")}


class _Stored(nn.Module):
    """Holds tensors under their keys, and cannot run."""

    def __init__(self, path: str, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._path = path
        for name in dict.fromkeys(key.partition(".")[0] for key in weights):
            if name in weights:
                self.register_buffer(name, weights[name].detach().clone())
            else:
                self.add_module(name, _Stored(path, under(f"{name}.", weights)))

    def forward(self, *_: object) -> Tensor:
        raise InputError(f"The network runs {self._path}, whose weights are missing or do not fit.")

"""Making a copy of a user's network that can be trained, copied again and saved."""

import pkgutil
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.weight_norm import WeightNorm

from sfda._utils.errors import InputError

# Lists a layer's tensors that were weight-normalised by the old hook, and so had other keys.
HOOKED = "hooked_weight_norms"
CACHE = "attention_bias_cache"


def own_network(network: str | nn.Module) -> nn.Module:
    """A private copy of a module, or of what a name such as ``my_file.MyNet`` gives when called."""
    if not isinstance(network, str):
        return private_copy(network)
    try:
        found = pkgutil.resolve_name(network)
        module = found if isinstance(found, nn.Module) else found()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot make the network {network!r} ({error}). Name a class or function that needs "
            "no arguments, such as my_file.MyNet."
        ) from error
    return private_copy(module)


def private_copy(network: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, in eval mode, which can itself be copied."""
    if not isinstance(network, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, got {type(network).__name__}.")
    if isinstance(network, torch.jit.ScriptModule):
        raise InputError("A TorchScript network cannot be adapted. Give the original nn.Module.")
    # DataParallel and torch.compile each hold the network as their one child.
    while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        network, "_orig_mod"
    ):
        network = next(network.children())
    # deepcopy refuses computed tensors, which the old weight norm and caches leave on a layer.
    values = (value for layer in network.modules() for value in vars(layer).values())
    copies: dict[int, Any] = {id(vars(layer)[CACHE]): {} for layer in _caching_layers(network)}
    copies |= {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and v.grad_fn}
    network = deepcopy(network, copies).cpu().float().eval()
    for layer in list(network.modules()):
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, WeightNorm):
                _parametrize(layer, hook)
    return without_caches(network)


def original_state(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The state dict of a private copy, under the keys that the original had."""
    state = module.state_dict(prefix=prefix)
    for path, layer in module.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        start = f"{path}." if path else ""
        for name in getattr(layer, HOOKED, ()):
            for index, part in enumerate("gv"):
                new_key = f"{start}parametrizations.{name}.original{index}"
                state[f"{start}{name}_{part}"] = state.pop(new_key)
    return state


def without_caches(network: nn.Module) -> nn.Module:
    """In eval mode LeViT, TinyViT and others cache their attention biases, which then go stale."""
    for layer in _caching_layers(network):
        if _clear_cache not in layer._forward_hooks.values():
            layer.register_forward_hook(_clear_cache, always_call=True)
    return network


def _caching_layers(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if CACHE in vars(layer)]


def _clear_cache(layer: nn.Module, *_: Any) -> None:
    vars(layer)[CACHE].clear()


def _parametrize(layer: nn.Module, hook: WeightNorm) -> None:
    """Change the old form of weight norm for the new one, with the same two tensors."""
    length, direction = (getattr(layer, f"{hook.name}_{part}") for part in "gv")
    nn.utils.remove_weight_norm(layer, hook.name)
    parts = weight_norm(layer, hook.name, hook.dim).get_submodule(f"parametrizations.{hook.name}")
    parts.load_state_dict({"original0": length, "original1": direction})
    vars(layer).setdefault(HOOKED, []).append(hook.name)

"""CUDA graphs: a GPU runs an ordinary network faster than Python can launch its kernels."""

import gc
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

from sfda.types import Activations

EAGER_PASSES = 8  # Recording takes as long as many passes, so a rare one is not worth it.
ROWS = 16  # A pass is padded to a multiple of this, so that a few recordings serve every count.
MEMORY_SHARE = 1 / 3  # A recording keeps its memory. Above this share of the GPU's, none is added.


class Graphs:
    """Replays the passes that recur. Their samples must be independent of each other.

    A network is run as it is if it has hooks, is compiled, or waits for a value from the GPU.
    """

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording | None] = {}
        self._counts: Counter[Hashable] = Counter()
        self._pools: dict[Hashable, tuple[Any, torch.cuda.Stream]] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return Graphs, ()  # A copy has other tensors, and records its own.

    def run(self, network: nn.Module, images: Tensor, turn: int) -> Activations:
        """Passes with one ``turn`` share memory: each one's backward must precede the next."""
        if images.requires_grad or (state := _state(network)) is None:
            return network(images)
        rows = -(-len(images) // ROWS) * ROWS
        precision = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = state, turn, rows, images.shape[1:], images.dtype, precision
        self._counts[key] += 1
        if self._counts[key] == EAGER_PASSES + 1 and _has_room(images.device):
            self.recordings[key] = self._record(network, images, rows, turn)
        recording = self.recordings.get(key)
        return recording(images) if recording else network(images)

    def _record(self, network: nn.Module, images: Tensor, rows: int, turn: int) -> Recording | None:
        device, trains = images.device, torch.is_grad_enabled()
        with torch.cuda.device(device), torch.inference_mode(False), torch.set_grad_enabled(trains):
            fresh = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            example = images[torch.arange(rows, device=device) % len(images)]
            try:
                return Recording(network, example, *self._pools.setdefault((device, turn), fresh))
            except RuntimeError:  # If the fault is the network's own, the plain pass shows it.
                return None


class Recording:
    """A forward pass over as many images and, where gradient is on, its backward pass."""

    def __init__(self, network: nn.Module, images: Tensor, pool: Any, stream: Any) -> None:
        self.images, trains = images, torch.is_grad_enabled()
        self.weights = {n: w for n, w in network.named_parameters() if trains and w.requires_grad}
        # Other leaves on the same memory, since the step's autograd graph is on another stream.
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}

        def forward() -> Tensor:
            parts = functional_call(network, leaves, self.images)
            self.widths = [part.shape[1] for part in parts]
            return torch.cat([part.float() for part in parts], dim=1)

        def backward(outputs: Tensor) -> tuple[Tensor, ...]:
            with torch.autocast("cuda", enabled=False):
                return torch.autograd.grad(
                    outputs, [*leaves.values()], self.incoming, True, allow_unused=True
                )

        with _OnDevice():
            self.incoming = torch.zeros_like(outputs := forward())
        if leaves:
            backward(outputs)  # The libraries choose their kernels in a first pass.
        del outputs
        with _recorded(pool, stream) as self.forward:
            outputs = forward()
        if leaves:
            with _recorded(pool, stream) as self.backward:
                self.gradients = backward(outputs)
        self.outputs = outputs.detach()

    def __call__(self, images: Tensor) -> Activations:
        outputs = _Replay.apply(self, images, *self.weights.values())
        return Activations(*(part.clone() for part in outputs.split(self.widths, dim=1)))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: Recording, images: Tensor, *weights: Tensor) -> Tensor:
        context.recording = recording
        recording.images[: len(images)] = images
        recording.images[len(images) :] = images[0]  # An earlier batch's may not be finite.
        recording.forward.replay()
        return recording.outputs[: len(images)].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        recording = context.recording
        recording.incoming.zero_()[: len(incoming)] = incoming
        recording.backward.replay()
        return None, None, *recording.gradients


def _state(network: nn.Module) -> Hashable | None:
    """Where a network's tensors are and which are trained, or None if it cannot be recorded."""
    layers, tensors = [network], []
    for layer in layers:
        if layer._forward_hooks or layer._forward_pre_hooks or layer._compiled_call_impl:
            return None
        layers += filter(lambda child: child is not None, layer._modules.values())  # type: ignore
        tensors += [*layer._parameters.values(), *layer._buffers.values()]
    return tuple((x.data_ptr(), x.requires_grad) for x in tensors if x is not None)


def _has_room(device: torch.device) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return free > (1 - MEMORY_SHARE) * total


class _OnDevice(TorchDispatchMode):
    """Refuses work that involves the host. In a recording it would fail, and spoil the stream."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        copies = func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        if waits or (copies and any(isinstance(x, Tensor) and x.is_cpu for x in (*args, result))):
            raise RuntimeError(f"{func} cannot be recorded.")
        return result


@contextmanager
def _recorded(pool: Any, stream: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # Freeing another graph would spoil this one.
    try:  # A loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield graph
    finally:
        if collects:
            gc.enable()

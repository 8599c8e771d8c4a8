"""Running a function on the GPU without Python: as a CUDA graph, recorded once and then replayed."""

import functools
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from flashgpt.kernels.runtime import TRITON_INSTALLED, is_interpreted


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # where the graph reads
    output: Tensor  # and where it writes


class Replayer:
    """Keeps the recordings of one function, one for each shape of its input.

    A replay repeats the function's kernels, with new inputs and new random numbers, and none of its Python. So the
    function must not wait for the GPU, and any other tensor that it uses must stay where it is.
    """

    def __init__(self, device: torch.device, *, enabled: bool = True) -> None:
        self.device = device
        # Triton's interpreter copies tensors to the CPU, which a graph cannot do.
        self.enabled = enabled and device.type == "cuda" and not (TRITON_INSTALLED and is_interpreted())
        self._recordings: dict[Hashable, Recording] = {}

    def run(self, function: Callable[[Any], Tensor], argument: Any) -> Tensor:
        """`function(argument)`, where `argument` is a tensor, or tuples and lists of tensors and constants."""
        if not self.enabled:
            return function(argument)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves(argument))
        if recording := self._recordings.get(key):
            for recorded, new in zip(recording.inputs, _tensors_in(argument), strict=True):
                recorded.copy_(new)
            recording.graph.replay()
            return recording.output.clone()

        result = self._warm_up(function, argument)
        if self._has_room():
            self._recordings[key] = self._record(function, tree_map_only(Tensor, torch.clone, argument))
        else:
            self.enabled = bool(self._recordings)  # those that exist hold their memory anyway
        return result

    def _warm_up(self, function: Callable[[Any], Tensor], argument: Any) -> Tensor:
        """An ordinary call on the stream that records, so that kernels are compiled and lasting memory is taken."""
        main, side = torch.cuda.current_stream(self.device), _recording_stream(self.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = function(argument)
        main.wait_stream(side)
        return result.clone()

    def _has_room(self) -> bool:
        """A graph keeps its memory to itself, and other work may need as much again."""
        total = torch.cuda.get_device_properties(self.device).total_memory
        return torch.cuda.memory_reserved(self.device) <= total / 2

    def _record(self, function: Callable[[Any], Tensor], argument: Any) -> Recording:
        graph = torch.cuda.CUDAGraph()
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        with _undisturbed(), torch.cuda.graph(graph, pool, _recording_stream(self.device), "thread_local"):
            output = function(argument)
        return Recording(graph, _tensors_in(argument), output)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A graph cannot keep autocast's cached casts alive, and collecting an old graph would spoil its recording."""
    was_collecting = gc.isenabled()
    gc.disable()
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        if was_collecting:
            gc.enable()


def _tensors_in(argument: Any) -> list[Tensor]:
    return [x for x in tree_leaves(argument) if isinstance(x, Tensor)]


@functools.cache  # cuBLAS keeps a workspace for every stream that it meets
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

"""A compiled kernel behind a flat list of numbers, which is the cheapest thing to launch.

Triton's own launch takes longer than a short kernel runs: it finds the binary that the arguments need, takes their
tuples apart and encodes every tensor map anew. Here that is done once, and only the addresses are left open.
"""

import copy
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pointer:
    """Stands in for a tensor where there is only an address."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True, eq=False)
class MapTemplate:
    """All of a tensor map but its address."""

    descriptor: Any
    encoding: Any  # what the compiler chose for it


@functools.lru_cache(maxsize=4096)
def encode(template: MapTemplate, address: int) -> list[Any]:
    """The tensor map, then its sizes and its strides."""
    torch.cuda.set_device(torch.cuda.current_device())  # encoding needs a context, which a new thread lacks
    descriptor = copy.copy(template.descriptor)
    descriptor.base = Pointer(address, descriptor.base.dtype)
    return _encoder()(descriptor, template.encoding)


@functools.cache
def _encoder() -> Any:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)  # one since Triton 3.7
    return lambda descriptor, encoding: make_tensordesc_arg(descriptor, encoding, *unused)


class Launch:
    """One launch of `binary`. Each tensor among its `arguments` must be at one of `addresses`."""

    def __init__(self, binary: Any, programs: int, arguments: Sequence[Any], addresses: Sequence[int]) -> None:
        self.programs = programs
        self.values: list[Any] = []
        self.open: list[tuple[int, int, MapTemplate | None]] = []  # a place in `values`, and one in `addresses`
        kinds: list[str] = []
        encodings = iter(getattr(binary.metadata, "tensordesc_meta", None) or ())
        for kind, value in _leaves(tuple(binary.src.signature.values()), arguments):
            if kind.startswith("tensordesc"):
                template, address, rank = MapTemplate(value, next(encodings)), value.base.data_ptr(), len(value.shape)
                self.open.append((len(self.values), addresses.index(address), template))
                self.values += encode(template, address)
                kinds += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]
                continue
            if isinstance(value, Tensor):
                self.open.append((len(self.values), addresses.index(value.data_ptr()), None))
            self.values.append(value.data_ptr() if kind.startswith("*") else value)
            kinds.append(kind)
        self.binary = _with_signature(binary, tuple(kinds))

    def values_at(self, addresses: Sequence[int]) -> list[Any]:
        values = self.values.copy()
        for place, index, template in self.open:
            values[place] = addresses[index] if template is None else encode(template, addresses[index])[0]
        return values

    def start(self, stream: int, values: list[Any]) -> None:
        binary = self.binary
        binary.run(self.programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *values)


def _leaves(kinds: tuple[Any, ...], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The arguments that were not compiled in, with their types."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value)
        elif kind != "constexpr":
            yield kind, value


@functools.cache
def _with_signature(binary: Any, kinds: tuple[str, ...]) -> Any:
    """A loaded copy of `binary`, whose launcher takes arguments of these types."""
    flat = copy.copy(binary)
    flat.src, flat.module = copy.copy(binary.src), None
    flat.src.signature, flat.src.constants = dict(enumerate(kinds)), {}
    if binary.metadata.target.backend == "cuda":
        starts_early = "griddepcontrol.wait" in binary.asm.get("ptx", "")  # see `await_earlier_kernels`
        flat.metadata = binary.metadata._replace(tensordesc_meta=None, launch_pdl=starts_early)
    flat._init_handles()
    return flat

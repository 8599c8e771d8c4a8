"""Lets a call that is laid out like an earlier one go straight to that one's launches.

Checking the arguments and finding the kernels takes longer than short kernels run. So the first call leaves a trail of
its steps. If those read nothing but its arguments and each other's results, later calls just repeat them. Whatever
PyTorch makes on the way, such as a copy or a seed, therefore rules a shortcut out.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from flashgpt.kernels.runtime import carries_tangents, dot_precision, eager_apply, is_plain_eager, needs_autograd

MOST_LAYOUTS = 512  # that are remembered
Function = TypeVar("Function", bound=Callable[..., Any])


class Step(NamedTuple):
    run: Callable[[list[Any]], None]
    inputs: Sequence[Any]  # tensors in a trail, and their places in a shortcut
    by_address: bool  # whether `run` takes them as addresses


class Backward(NamedTuple):
    """`run(*filled, *inputs, dout)` gives the gradients of `inputs`, given that of `output`."""

    run: Callable[..., Any]
    inputs: Sequence[Tensor]
    output: Tensor


@dataclass
class Trail:
    steps: list[Step] = field(default_factory=list)
    filled: list[Tensor] = field(default_factory=list)  # the new tensors that the steps write
    backward: Backward | None = None


_trail: ContextVar[Trail | None] = ContextVar("trail", default=None)


def note_launches(run: Callable[[list[int]], None], tensors: Sequence[Tensor], fills: Sequence[Any]) -> None:
    """Say that `run` has been given the addresses of `tensors`. `fills` are the new ones, or None."""
    if (trail := _trail.get()) is not None:
        trail.steps.append(Step(run, tensors, by_address=True))
        trail.filled += [x for x in fills if x is not None]


def note_backward(backward: Backward) -> None:
    """Only with this can a call that needs gradients take a shortcut."""
    if (trail := _trail.get()) is not None:
        trail.backward = backward


def run_each_time(run: Callable[[list[Any]], None], arguments: Sequence[Tensor | None]) -> None:
    """Do something with some of the call's arguments, such as check their values, now and in every shortcut."""
    run(list(arguments))
    if (trail := _trail.get()) is not None:
        trail.steps.append(Step(run, arguments, by_address=False))


def layouts_of(tensors: Sequence[Tensor]) -> tuple[list[int], list[Hashable]]:
    """Their addresses, and all else about them that a launch can depend on."""
    addresses = [x.data_ptr() for x in tensors]
    # Two tensors at one address cannot be told apart, so what was learnt serves only where they are again.
    return addresses, [
        (x.shape, x.stride(), x.dtype, x.get_device(), address % 16, addresses.index(address))
        for x, address in zip(tensors, addresses, strict=True)
    ]


class Shortcut:
    def __init__(self, trail: Trail, arguments: list[Tensor], result: Any) -> None:
        """Raises ValueError if a step uses, or the result is, a tensor that no step has made."""
        new = {x.data_ptr(): x for x in trail.filled}
        results = [result] if isinstance(result, Tensor) else result
        self.results = [list(new).index(x.data_ptr()) for x in results]
        new |= {x.data_ptr(): x for x in results}  # as the caller views them
        self.layouts = [(x.shape, x.stride(), x.dtype) for x in new.values()]

        addresses = [*(x.data_ptr() for x in arguments), *new]
        identities = [id(x) for x in (*arguments, None)]
        self.steps = []
        for run, tensors, by_address in trail.steps:
            places = [addresses.index(x.data_ptr()) if by_address else identities.index(id(x)) for x in tensors]
            self.steps.append(Step(run, places, by_address))

        self.backward = None
        if needs_autograd(*results):
            backward = trail.backward
            if backward is None or backward.output is not result or [*map(id, backward.inputs)] != identities[:-1]:
                raise ValueError("no backward pass fits the call")
            self.backward = with_shortcuts(backward.run)

    def take(self, arguments: Sequence[Tensor], addresses: list[int]) -> Any:
        if self.backward is not None:
            return _apply_differentiable(self, addresses, *arguments)
        new = self.fill(arguments, addresses)
        return new[self.results[0]] if len(self.results) == 1 else tuple([new[place] for place in self.results])

    def fill(self, arguments: Sequence[Tensor], addresses: list[int]) -> list[Tensor]:
        allocate = arguments[0].new_empty_strided
        new = [allocate(shape, strides, dtype=dtype) for shape, strides, dtype in self.layouts]
        addresses += [x.data_ptr() for x in new]
        for run, places, by_address in self.steps:
            known = addresses if by_address else [*arguments, None]
            run([known[place] for place in places])
        return new


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shortcut: Shortcut, addresses: list[int], *arguments: Tensor) -> Tensor:
        new = shortcut.fill(arguments, addresses)
        ctx.save_for_backward(*new, *arguments)  # in the whole way's order, which activation checkpointing relies on
        ctx.run = shortcut.backward
        return new[shortcut.results[0]]

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.run(*ctx.saved_tensors, dout)


_apply_differentiable = eager_apply(Differentiable)


def with_shortcuts(function: Function) -> Function:
    """Outside its steps, `function` must neither read the values of its arguments nor write them."""
    shortcuts: dict[Hashable, Shortcut | None] = {}

    def learn(key: Hashable, tensors: list[Tensor], arguments: Any, keywords: Any) -> Any:
        _trail.set(trail := Trail())
        result = function(*arguments, **keywords)
        if len(shortcuts) >= MOST_LAYOUTS:
            shortcuts.clear()
        shortcuts[key] = None
        with contextlib.suppress(ValueError):
            shortcuts[key] = Shortcut(trail, tensors, result)
        return result

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        values = *arguments, *keywords.values()
        tensors = [x for x in values if isinstance(x, Tensor)]
        if not (tensors and is_plain_eager(*tensors) and _is_current(tensors[0])) or carries_tangents():
            return function(*arguments, **keywords)
        addresses, layouts = layouts_of(tensors)
        others = [Tensor if isinstance(x, Tensor) else (x, type(x)) for x in values]
        key: Any = *layouts, *others, *keywords, *_surroundings(tensors)
        try:
            shortcut = shortcuts.get(key)
        except TypeError:  # an argument cannot be hashed
            return function(*arguments, **keywords)
        if shortcut is not None:
            return shortcut.take(tensors, addresses)
        if key in shortcuts:
            return function(*arguments, **keywords)
        return copy_context().run(learn, key, tensors, arguments, keywords)

    return cast(Function, call)


def _is_current(x: Tensor) -> bool:
    return x.is_cuda and x.get_device() == torch.cuda.current_device()


def _surroundings(tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """The settings of PyTorch that a call follows."""
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    precision = dot_precision(torch.float32, on_nvidia=True)
    return needs_autograd(*tensors), autocast, precision, torch.are_deterministic_algorithms_enabled()

"""Lets a call that is laid out like an earlier one go straight to that one's launches.

Decoding is a stream of such calls, and checking their arguments takes longer than their kernels run. The first call
leaves a trail of its steps. If those read nothing but its arguments and each other's results, later calls just repeat
them. Whatever PyTorch makes on the way, such as a copy or a seed, therefore rules a shortcut out.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from flashgpt.kernels.runtime import dot_precision, is_plain_eager, needs_autograd

MOST_LAYOUTS = 512  # that are remembered
Function = TypeVar("Function", bound=Callable[..., Any])


class Step(NamedTuple):
    run: Callable[[list[Any]], None]
    tensors: Sequence[Any]
    fills: Sequence[Tensor] = ()  # those of them that are new
    by_address: bool = True  # how `run` takes them


_trail: ContextVar[list[Step] | None] = ContextVar("trail", default=None)


def note_launches(run: Callable[[list[int]], None], tensors: Sequence[Any], fills: Sequence[Any]) -> None:
    """Say that `run` has been given the addresses of those `tensors` that are not None."""
    if (trail := _trail.get()) is not None:
        trail.append(Step(run, [x for x in tensors if x is not None], [x for x in fills if x is not None]))


def check_each_time(check: Callable[[list[Any]], None], arguments: Sequence[Tensor | None]) -> None:
    """Run a check of the values in some arguments, now and in every shortcut."""
    check(list(arguments))
    if (trail := _trail.get()) is not None:
        trail.append(Step(check, arguments, by_address=False))


def layouts_of(values: Sequence[Any]) -> tuple[list[int], tuple[Hashable, ...]]:
    """The addresses of the tensors among `values`, and all else about `values` that a launch can depend on."""
    addresses: list[int] = []
    layouts = []
    for x in values:
        if x is not None and isinstance(x, Tensor):
            addresses.append(address := x.data_ptr())
            # Two tensors at one address cannot be told apart, so what was learnt serves only where they are again.
            x = x.shape, x.stride(), x.dtype, x.device, address % 16, addresses.index(address)
        layouts.append(x)
    return addresses, tuple(layouts)


class Shortcut:
    def __init__(self, trail: list[Step], arguments: list[Tensor], result: Any) -> None:
        """Raises ValueError if a step uses, or the result is, a tensor that no step has made."""
        new = {x.data_ptr(): x for step in trail for x in step.fills}
        results = [result] if isinstance(result, Tensor) else result
        self.results = [list(new).index(x.data_ptr()) for x in results]
        new |= {x.data_ptr(): x for x in results}  # as the caller views them
        self.layouts = [(x.shape, x.stride(), x.dtype) for x in new.values()]

        addresses = [*(x.data_ptr() for x in arguments), *new]
        identities = [id(x) for x in (*arguments, None)]
        self.steps = []
        for run, tensors, _, by_address in trail:
            places = [addresses.index(x.data_ptr()) if by_address else identities.index(id(x)) for x in tensors]
            self.steps.append((run, places, by_address))

    def take(self, arguments: list[Tensor], addresses: list[int]) -> Any:
        new = [arguments[0].new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in self.layouts]
        addresses += [x.data_ptr() for x in new]
        for run, places, by_address in self.steps:
            known = addresses if by_address else [*arguments, None]
            run([known[place] for place in places])
        return new[self.results[0]] if len(self.results) == 1 else tuple(new[place] for place in self.results)


def with_shortcuts(function: Function) -> Function:
    """Outside its steps, `function` must neither read the values of its arguments nor write them."""
    shortcuts: dict[Hashable, Shortcut | None] = {}

    def learn(key: Hashable, tensors: list[Tensor], arguments: Any, keywords: Any) -> Any:
        trail: list[Step] = []
        _trail.set(trail)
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
        if tensors := _tensors_for_inference(values):
            addresses, layouts = layouts_of(values)
            autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
            key = layouts, *map(type, values), *keywords, autocast, dot_precision(tensors[0].dtype, on_nvidia=True)
            try:
                shortcut = shortcuts.get(key)
            except TypeError:  # an argument cannot be hashed
                return function(*arguments, **keywords)
            if shortcut is not None:
                return shortcut.take(tensors, addresses)
            if key not in shortcuts:
                return copy_context().run(learn, key, tensors, arguments, keywords)
        return function(*arguments, **keywords)

    return cast(Function, call)


def _tensors_for_inference(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among `values`, if this is a plain call on the current GPU that needs no gradient."""
    if not (values and isinstance(values[0], Tensor)) or needs_autograd(values[0]):
        return []
    tensors = [x for x in values if isinstance(x, Tensor)]
    return tensors if is_plain_eager(*tensors) and not needs_autograd(*tensors) and _is_current(tensors[0]) else []


def _is_current(x: Tensor) -> bool:
    return x.is_cuda and x.get_device() == torch.cuda.current_device()

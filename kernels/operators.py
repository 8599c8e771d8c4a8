"""Makes a function over tensors into an operator that autograd and the compiler understand."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flashgpt.kernels.runtime import eager_apply, is_plain_eager, needs_autograd


def define_operator(
    name: str,
    schema: str,
    compute: Callable[..., Any],
    allocate: Callable[..., Any],
    *,
    operands: int,
    save: Callable[..., None] = lambda ctx, inputs, output: None,
    backward: Callable[..., Any] | None = None,
    writes: Sequence[str] = (),
) -> Callable[..., Any]:
    """Register `flashgpt::name`, and return the quickest way to call it.

    The compiler, tracers and dispatch modes need the registered operator, but its dispatch takes longer than a short
    kernel runs. So plain eager calls go around it, with the same `save(ctx, inputs, output)` and `backward`.
    `allocate` returns empty results. The first `operands` arguments are the tensors that may need a gradient.
    """

    def refuse(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            f"flashgpt::{name} cannot be differentiated; for second derivatives, use attention's backend 'naive'"
        )

    def compute_and_save(ctx: Any, *inputs: Any) -> Any:
        inputs = inputs[:operands] + inputs[operands]
        output = compute(*inputs)
        save(ctx, inputs, output)
        return output

    def one_at_a_time(info: Any, axes: Sequence[int | None], *inputs: Any) -> tuple[Any, Any]:
        return _map_over(registered, info.batch_size, axes, inputs)

    backward = backward or refuse
    registered = torch.library.custom_op(f"flashgpt::{name}", compute, mutates_args=writes, schema=schema)
    registered.register_fake(allocate)
    if not writes:
        registered.register_autograd(backward, setup_context=save)
        registered.register_vmap(one_at_a_time)
    apply_eagerly = eager_apply(_function(name, forward=compute_and_save, backward=backward))
    # `torch.func` takes only this form of Function, which is the slower one, and not an operator's own autograd.
    transformable = _function(name, forward=lambda *inputs: registered(*inputs), setup_context=save, backward=backward)

    def call(*inputs: Any) -> Any:
        tensors = inputs[:operands]
        if is_plain_eager(*tensors):
            # Each argument that autograd sees costs time, so the others go as one.
            return apply_eagerly(*tensors, inputs[operands:]) if needs_autograd(*tensors) else compute(*inputs)
        if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
            return transformable.apply(*inputs)
        return registered(*inputs)

    return call


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), {**members, "generate_vmap_rule": True})


def _map_over(
    function: Callable[..., Any], count: int, axes: Sequence[int | None], inputs: Sequence[Any]
) -> tuple[Any, Any]:
    """A rule for `torch.vmap`: the stacked results of a loop, and the axis along which each is stacked."""
    columns = [
        [x] * count if axis is None else x.movedim(axis, 0).contiguous() for x, axis in zip(inputs, axes, strict=True)
    ]
    results = [function(*row) for row in zip(*columns, strict=True)]
    if isinstance(results[0], torch.Tensor):
        return torch.stack(results), 0
    stacked = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*results, strict=True))
    return stacked, tuple(None if x is None else 0 for x in stacked)

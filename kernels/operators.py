"""Makes a function over tensors into an operator that autograd and the compiler understand."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flashgpt.kernels.runtime import is_plain_eager, needs_autograd


def define_operator(
    name: str,
    schema: str,
    compute: Callable[..., Any],
    allocate: Callable[..., Any],
    *,
    operands: int,
    save: Callable[..., None] | None = None,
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

    def eager_forward(ctx: Any, *inputs: Any) -> Any:
        output = compute(*inputs)
        if save is not None:
            save(ctx, inputs, output)
        return output

    registered = torch.library.custom_op(f"flashgpt::{name}", compute, mutates_args=writes, schema=schema)
    registered.register_fake(allocate)
    if not writes:
        registered.register_autograd(backward or refuse, setup_context=save)
    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(backward or refuse)}
    eager: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        tensors = inputs[:operands]
        if not is_plain_eager(*tensors):
            return registered(*inputs)
        return eager.apply(*inputs) if needs_autograd(*tensors) else compute(*inputs)

    return call

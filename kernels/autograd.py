"""Wires the two passes to autograd and `torch.library`.

Registered operators are what the compiler, tracers and dispatch modes need, but their dispatch takes longer than a
short kernel runs. So plain eager calls go around them. Both routes save and differentiate with the same functions.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from flashgpt.kernels import passes
from flashgpt.kernels.problem import Gradients, Problem
from flashgpt.kernels.runtime import is_plain_eager, needs_autograd

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
}
PROBLEM_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Problem.__annotations__.items())
_TENSORS = PROBLEM_SCHEMA.count("Tensor")  # a problem's tensors come first,
_DIFFERENTIABLE = 5  # and of those, q, k, v, bias and sinks


def attend(backend: str, problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of `tiled` or `triton`, both differentiable."""
    inputs = problem[:_DIFFERENTIABLE]
    if not is_plain_eager(*inputs):
        return forward_op(*problem, backend)
    if needs_autograd(*inputs):
        return _EagerAttention.apply(*inputs, problem, backend)
    return passes.forward(backend, problem)


def differentiate(
    backend: str, problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, bias_grad: bool
) -> Gradients:
    # Grad mode is on only under create_graph=True, when the operator must be there to refuse a second derivative.
    if is_plain_eager(out, dout, dlse) and not torch.is_grad_enabled():
        return passes.backward(backend, problem, out, lse, dout, dlse, bias_grad)
    dq, dk, dv, dbias, delta = backward_op(out, lse, dout, dlse, bias_grad, backend, *problem)
    return Gradients(dq, dk, dv, dbias if bias_grad else None, delta)


def _save(ctx: Any, backend: str, problem: Problem, out: Tensor, lse: Tensor) -> None:
    ctx.save_for_backward(out, lse, *problem[:_TENSORS])
    ctx.backend, ctx.settings = backend, problem[_TENSORS:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    problem = Problem(*tensors, *ctx.settings)
    _, _, _, bias_grad, sinks_grad, *others = ctx.needs_input_grad
    if dout is None:
        dout = torch.zeros_like(out)
    dq, dk, dv, dbias, delta = differentiate(ctx.backend, problem, out, lse, dout, dlse, bias_grad)
    dsinks = passes.sinks_gradient(problem.sinks, lse, delta) if sinks_grad and problem.sinks is not None else None
    return dq, dk, dv, dbias, dsinks, *[None] * len(others)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        problem, backend = inputs[_DIFFERENTIABLE:]
        out, lse = passes.forward(backend, problem)
        _save(ctx, backend, problem, out, lse)
        return out, lse

    backward = staticmethod(_backward)  # type: ignore[assignment]


@torch.library.custom_op(
    "flashgpt::attention", mutates_args=(), schema=f"({PROBLEM_SCHEMA}, str backend) -> (Tensor, Tensor)"
)
def forward_op(*inputs: Any) -> tuple[Tensor, Tensor]:
    return passes.forward(inputs[-1], Problem(*inputs[:-1]))


@forward_op.register_fake
def _forward_shapes(*inputs: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*inputs[:-1])
    return problem.empty_output(), problem.empty_lse()


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, inputs[-1], Problem(*inputs[:-1]), *output)


@torch.library.custom_op(
    "flashgpt::attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, bool bias_grad, str backend, {PROBLEM_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def backward_op(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, bias_grad: bool, backend: str, *problem: Any
) -> tuple[Tensor, ...]:
    return _all_tensors(passes.backward(backend, Problem(*problem), out, lse, dout, dlse, bias_grad))


@backward_op.register_fake
def _backward_shapes(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, bias_grad: bool, backend: str, *problem: Any
) -> tuple[Tensor, ...]:
    return _all_tensors(passes.empty_gradients(Problem(*problem), bias_grad))


def _all_tensors(gradients: Gradients) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(gradients.dq.new_empty(0) if x is None else x for x in gradients)


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("the backends 'tiled' and 'triton' have no second derivative; 'naive' has")


forward_op.register_autograd(_backward, setup_context=_save_for_op)
backward_op.register_autograd(_refuse_second_derivative)

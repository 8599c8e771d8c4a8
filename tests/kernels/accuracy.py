"""The accuracy rule. Error is the L2 distance to the float64 reference.

- 16-bit types: at most twice the worse of plain PyTorch and flash attention in the same type, plus a rounding floor.
  SDPA's flash kernel takes few of the options, so its arithmetic is written out in the reference.
- fp32 and fp64: a relative error of at most `max(1e-5 or 1e-12, 4 * eps * largest score)`.
- Where the true result cancels, the measure is the size of the terms that cancel.
"""

import contextlib
import math

import torch

from flashgpt import attention, attention_kernel
from tests.kernels.reference import next_dropout_seed, reference_parts
from tests.kernels.support import poisoned_memory

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def assert_accurate(name, actual, exact, *, peers=(), dtype=None, largest_score=0.0, terms=None):
    """`peers` are other results in `dtype`, the type of the inputs; `terms` is the L2 size of what was summed."""
    dtype = dtype or actual.dtype
    assert actual.shape == exact.shape, f"{name}: shape {tuple(actual.shape)}, expected {tuple(exact.shape)}"
    hidden = exact == -math.inf
    assert torch.equal(actual == -math.inf, hidden), f"{name}: -inf in the wrong places"
    wrong = ~(actual.isfinite() | hidden)
    assert not wrong.any(), f"{name}: {wrong.sum()} entries are not finite, the first at {wrong.nonzero()[0].tolist()}"

    def norm(x):
        return x.detach().double().masked_fill(hidden, 0).norm().item()

    info = torch.finfo(dtype)
    size = norm(exact) if terms is None else max(norm(exact), norm(terms) / 2)
    bound = size * max(1e-12 if dtype == torch.float64 else 1e-5, 4 * min(info.eps, 2**-23) * largest_score)
    if info.bits == 16:
        bound += 2 * max((error for peer in peers if math.isfinite(error := norm(peer - exact))), default=0.0)
    coarsest = max(info, torch.finfo(actual.dtype), key=lambda candidate: candidate.eps)
    if coarsest.bits < 64:
        root = math.sqrt(max(exact.numel(), 1))  # the error of a few entries does not average out
        bound += coarsest.eps * (size * (0.5 + 4 / root) + coarsest.smallest_normal * root)
    error = norm(actual - exact)
    if error > bound:
        worst = torch.unravel_index((actual - exact).masked_fill(hidden, 0).abs().argmax(), exact.shape)
        raise AssertionError(
            f"{name}: error {error:.3e} is over the bound {bound:.3e} (size {size:.3e}, {dtype}); "
            f"worst at {[int(i) for i in worst]}: {actual[worst].item():.6g}, expected {exact[worst].item():.6g}"
        )


def check_attention(q, k, v, *, backend, kernel=None, dout=None, dlse=None, frozen=(), run=attention, **options):
    """Run both passes and hold every result to the rule. Returns them by name: "out", "lse", "dq" and so on.

    Tensors have four axes and are used with their own strides. `kernel` is the name that `attention_kernel` must
    give. `dlse=True` sends a random gradient into the log-sum-exp. Inputs named in `frozen` get no gradient.
    """
    given = {"q": q, "k": k, "v": v, **options}
    names = [name for name in DIFFERENTIABLE if given.get(name) is not None and name not in frozen]
    if kernel is not None:
        assert (chosen := attention_kernel(**given, backend=backend)) == kernel, f"{chosen} runs, not {kernel}"
    if dout is None:
        dout = torch.randn(*q.shape[:3], v.shape[3], dtype=q.dtype, device=q.device)
    if dlse is True:
        dlse = torch.randn(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    seed = next_dropout_seed(q.device) if options.get("dropout") else None

    def both_passes(function, cast=lambda x: x):
        leaves = {name: cast(given[name].detach()).requires_grad_() for name in names}
        out, lse, *rest = function(**(given | leaves))
        results = {"out": out} if lse is None else {"out": out, "lse": lse}
        if names:
            outputs, incoming = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse])
            gradients = torch.autograd.grad(outputs, list(leaves.values()), [cast(x) for x in incoming])
            results |= {f"d{name}": gradient for name, gradient in zip(names, gradients, strict=True)}
        return {name: x.detach() for name, x in results.items()}, rest

    def under_test(**arguments):
        if backend == "sdpa":
            return run(**arguments, backend=backend), None
        return run(**arguments, backend=backend, return_lse=True)

    def reference(dtype, flash=False):
        return lambda **arguments: reference_parts(**arguments, dtype=dtype, flash=flash, seed=seed)

    with poisoned_memory() if run is attention else contextlib.nullcontext():
        actual, _ = both_passes(under_test)
    exact, (largest_score, sequences) = both_passes(reference(torch.float64), cast=torch.Tensor.double)
    peers = [both_passes(reference(q.dtype, flash))[0] for flash in (False, True) if q.dtype.itemsize == 2]
    terms = _sizes_of_terms(given, sequences, dout, dlse)

    assert actual["out"].dtype == q.dtype
    assert "lse" not in actual or actual["lse"].dtype == torch.promote_types(q.dtype, torch.float32)
    failures = []
    for name, result in actual.items():
        try:
            assert_accurate(
                f"{backend} {name}",
                result,
                exact[name],
                peers=[peer[name] for peer in peers],
                dtype=q.dtype,
                largest_score=largest_score,
                terms=terms[name],
            )
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n".join(failures)
    return actual


def _sizes_of_terms(given, sequences, dout, dlse):
    """Each result again, as the root of the sum of its squared terms: about its own size, unless they cancel."""
    q, k, v, dout = (x.detach().double().square() for x in (given["q"], given["k"], given["v"], dout))
    batch, heads, queries, dim = q.shape
    key_heads, bias = k.shape[1], given.get("bias")
    group = heads // max(key_heads, 1)
    k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    scale = 1 / dim if given.get("scale") is None else given["scale"] ** 2
    out, dq, dk, dv, dsinks = (torch.zeros_like(x) for x in (dout, q, k, v, q.new_empty(heads)))
    dscores = None if bias is None else q.new_zeros(batch, heads, queries, k.shape[2])
    for b, rows, columns, weights, factors in sequences:
        kept = (weights[..., :-1] * factors).square()
        out[b, :, rows] = kept @ v[b, :, columns]
        dv[b, :, columns] = kept.mT @ dout[b, :, rows]
        products = kept * (dout[b, :, rows] @ v[b, :, columns].mT)
        delta = products.sum(dim=-1, keepdim=True) + (0 if dlse is None else dlse[b, :, rows, None].square())
        ds = products + weights[..., :-1].square() * delta
        dq[b, :, rows], dk[b, :, columns] = scale * ds @ k[b, :, columns], scale * ds.mT @ q[b, :, rows]
        dsinks += (weights[..., -1:].square() * delta).sum(dim=(1, 2))
        if dscores is not None:
            dscores[b, :, rows, columns] = ds
    dk, dv = (x.unflatten(1, (key_heads, group)).sum(dim=2) for x in (dk, dv))
    squares = {"out": out, "lse": q.new_ones(q.shape[:3]), "dq": dq, "dk": dk, "dv": dv, "dsinks": dsinks}
    if bias is not None:
        squares["dbias"] = dscores.sum_to_size(bias.shape)
    return {name: x.sqrt() for name, x in squares.items()}

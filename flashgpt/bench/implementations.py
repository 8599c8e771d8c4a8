"""How each implementation of attention is called. What a model would prepare once is prepared outside the call."""

import inspect
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashgpt import attention, attention_kernel
from flashgpt.bench.case import NOT_TIMED, OURS, CannotRun
from flashgpt.bench.inputs import Call, Inputs, reach
from flashgpt.hardware import INTERPRETER

GPU_PEERS = ("fa4", "cudnn", "fa2", "flex", "efficient")
CPU_PEERS = ("sdpa", "naive")
LARGEST_MASK_BYTES = 4 * 2**30
HIDDEN_SCORE = torch.finfo(torch.float16).min  # finite, so that a wholly hidden tile gives no kernel a NaN


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def _packed(x: Tensor) -> Tensor:
    return x.flatten(0, 1)


def _flashgpt(inputs: Inputs, **overrides: Any) -> Call:
    options, operands = inputs.options, inputs.operands(_heads_first)
    wanted: dict[str, Any] = {
        "causal": options.causal,
        "window": tuple(options.window),
        "align": "bottom_right" if inputs.shift and (inputs.needs_band or options.alibi) else "top_left",
        "bias": inputs.bias,
        "alibi_slopes": inputs.slopes,
        "softcap": options.softcap,
        "dropout": options.dropout,
        "deterministic": options.deterministic,
    }
    arguments = wanted | _packing(inputs) | overrides
    kernel = attention_kernel(*operands, **arguments)
    if kernel == INTERPRETER:
        raise CannotRun(NOT_TIMED)
    return Call(partial(attention, *operands, **arguments), operands, _heads_first, kernel=kernel)


def _fa4(inputs: Inputs) -> Call:
    try:
        from flash_attn.cute import flash_attn_func, flash_attn_varlen_func  # type: ignore[import-not-found]
    except ImportError as error:
        raise CannotRun(f"is not installed ({error})") from error
    _refuse(inputs, "alibi", "bias", "dropout")
    if inputs.q.dtype == torch.float32:
        raise CannotRun("has no fp32")
    options = inputs.options
    function, layout = (flash_attn_varlen_func, _packed) if options.documents else (flash_attn_func, Tensor.detach)
    operands = inputs.operands(layout)
    arguments = {"causal": options.causal, "window_size": tuple(options.window), "softcap": options.softcap or 0.0}
    arguments |= _packing(inputs)
    return Call(lambda: function(*operands, **arguments)[0], operands, layout)


def _fa2(inputs: Inputs) -> Call:
    """SDPA has neither packed sequences nor windows, but `varlen_attn` reaches the same kernels with both."""
    _refuse(inputs, "alibi", "bias", "softcap")
    options = inputs.options
    if not options.documents and not inputs.needs_band:
        return _sdpa(inputs, [SDPBackend.FLASH_ATTENTION])
    from torch.nn.attention.varlen import varlen_attn

    if options.dropout or inputs.q.dtype == torch.float32:
        raise CannotRun("has neither dropout nor fp32 with windows or packed sequences")
    q_lengths, k_lengths = (options.documents or [x.shape[1]] * len(x) for x in (inputs.q, inputs.k))
    operands = inputs.operands(_packed)
    packing = inputs.offsets(q_lengths), inputs.offsets(k_lengths), max(q_lengths), max(k_lengths)
    arguments: dict[str, Any] = {"window_size": tuple(-1 if limit is None else limit for limit in reach(options))}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # PyTorch 2.11 takes grouped heads unasked
        arguments["enable_gqa"] = inputs.is_grouped
    forward: Callable[..., Any] = varlen_attn
    return Call(partial(forward, *operands, *packing, **arguments), operands, _packed)


def _sdpa(inputs: Inputs, backends: list[SDPBackend]) -> Call:
    _refuse(inputs, "documents", "softcap")
    options, operands = inputs.options, inputs.operands(_heads_first)
    q, k, v = operands
    mask, causal = _additive_mask(inputs), options.causal and inputs.shift == 0
    if mask is not None and causal and q.is_cpu:  # only the GPU kernels take a mask beside is_causal
        if options.bias:
            raise CannotRun("takes no bias beside is_causal on a CPU")
        causal = False
    forward = partial(F.scaled_dot_product_attention, q, k, v, mask, options.dropout, causal)
    forward = partial(forward, enable_gqa=inputs.is_grouped)
    call = Call(forward, operands, _heads_first, partial(sdpa_kernel, backends))
    with warnings.catch_warnings(record=True, action="always") as caught, call.context():
        try:
            forward()
        except RuntimeError as error:
            if not re.search("No available kernel|No viable backend", str(error)):
                raise
            # SDPA gives its reason in a warning, among others about the kernels that were switched off.
            texts = [str(warning.message).partition(" (Triggered")[0] for warning in caught or []]
            reasons = [text for text in texts if not re.search("not used because|runtime disabled", text)]
            raise CannotRun(reasons[0] if reasons else str(error)) from error
    return call


def _additive_mask(inputs: Inputs) -> Tensor | None:
    """The bias, or a window and ALiBi written out as a matrix."""
    if not inputs.needs_band and inputs.slopes is None:
        return inputs.bias
    if inputs.bias is not None:
        raise CannotRun("takes one mask, so no bias beside a window or ALiBi")
    q, slopes = inputs.q, [0.0] if inputs.slopes is None else inputs.slopes.tolist()
    if len(slopes) * inputs.queries * inputs.keys * q.itemsize > LARGEST_MASK_BYTES:
        raise CannotRun(f"needs a mask of more than {LARGEST_MASK_BYTES >> 30} GiB")
    rows = torch.arange(inputs.queries, device=q.device)
    distances = inputs.distances(rows).float()
    mask = q.new_empty(1, len(slopes), inputs.queries, inputs.keys)
    for head, slope in enumerate(slopes):
        mask[0, head] = -slope * distances
    return mask.masked_fill_(~inputs.visible(rows), HIDDEN_SCORE)


def _flex(inputs: Inputs) -> Call:
    _refuse(inputs, "dropout")
    from flashgpt.bench.flex import compile_flex  # the compiler takes seconds to import

    operands = inputs.operands(_heads_first)
    return Call(partial(compile_flex(inputs), *operands), operands, _heads_first)


def _packing(inputs: Inputs) -> dict[str, Any]:
    if not (lengths := inputs.options.documents):
        return {}
    offsets, longest = inputs.offsets(lengths), max(lengths)
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}


def _refuse(inputs: Inputs, *missing: str) -> None:
    for option in missing:
        if getattr(inputs.options, option):
            raise CannotRun(f"has no option for {'packed sequences' if option == 'documents' else option}")


IMPLEMENTATIONS: dict[str, Callable[[Inputs], Call]] = {
    OURS: _flashgpt,
    "default": partial(_flashgpt, deterministic=False),
    "naive": partial(_flashgpt, backend="naive"),
    "fa4": _fa4,
    "fa2": _fa2,
    "flex": _flex,
    "cudnn": partial(_sdpa, backends=[SDPBackend.CUDNN_ATTENTION]),
    "efficient": partial(_sdpa, backends=[SDPBackend.EFFICIENT_ATTENTION]),
    "sdpa": partial(_sdpa, backends=[SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
}

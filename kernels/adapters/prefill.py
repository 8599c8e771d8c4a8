"""vLLM's prefill call."""

from torch import Tensor

from flashgpt.kernels import autograd
from flashgpt.kernels.arguments import build_problem, per_sequence
from flashgpt.kernels.attention import choose_backend
from flashgpt.kernels.checks import FLOATS, INDICES, as_finite, as_integer, check_shape, check_tensor, check_values
from flashgpt.kernels.runtime import is_free_to_read, without_autocast


def context_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    max_input_len: int,
    is_causal: bool = True,
    softmax_scale: float | None = None,
    sliding_window_q: int | None = None,
    sliding_window_k: int | None = None,
    *,
    backend: str = "auto",
) -> None:
    """Write the self-attention of each sequence into `o`, outside autograd. Tensors are (tokens, heads, dim).

    Sequence `s` is the `b_seq_len[s]` tokens from `b_start_loc[s]`. Sequences may come in any order, and the rows of
    `o` between them are left as they are. `sliding_window_q` looks back and `sliding_window_k` ahead; for these two,
    both 0 and None mean no limit. `backend` is "auto", "tiled" or "triton".
    """
    check_tensor("q", q, FLOATS)
    for name, x in (("q", q), ("k", k), ("v", v), ("o", o)):
        check_tensor(name, x, (q.dtype,), q.device)
        if x.ndim != 3 or x.shape[0] != q.shape[0]:
            raise ValueError(f"{name} must have shape (tokens, heads, dim), with the tokens of q, got {tuple(x.shape)}")
    check_shape("o", o, "the tokens and heads of q and the dim of v", (*q.shape[:2], v.shape[2]))
    if o.numel() and any(stride == 0 and size > 1 for stride, size in zip(o.stride(), o.shape, strict=True)):
        raise ValueError("o must not be an expanded tensor, whose entries share memory")
    if backend not in ("auto", "tiled", "triton"):
        raise ValueError(f"backend must be one of auto, tiled, triton, got {backend!r}")
    longest = min(as_integer("max_input_len", max_input_len, 0), q.shape[0])
    starts, ends = _spans(b_start_loc, b_seq_len, longest, q)
    scale = None if softmax_scale is None else as_finite("softmax_scale", softmax_scale)
    window = _limit("sliding_window_q", sliding_window_q), _limit("sliding_window_k", sliding_window_k)

    q, k, v, o = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v, o))
    with without_autocast(q):  # `o` has fixed the type
        problem = build_problem(q, k, v, is_causal, scale, window)
    problem = problem._replace(
        q_starts=starts, q_ends=ends, k_starts=starts, k_ends=ends, max_queries=longest, max_keys=longest
    )
    autograd.attend_into(o, choose_backend(backend, problem), problem)


def _limit(name: str, window: int | None) -> int | None:
    return None if window is None else as_integer(name, window, 0) or None


def _spans(starts: Tensor, lengths: Tensor, longest: int, q: Tensor) -> tuple[Tensor, Tensor]:
    check_tensor("b_start_loc", starts, INDICES, q.device)
    check_tensor("b_seq_len", lengths, INDICES, q.device)
    sequences = lengths.numel()
    lengths = per_sequence("b_seq_len", lengths, q, sequences)
    check_shape("b_start_loc", starts, "one entry for each sequence", (sequences,), (sequences + 1,))
    starts = starts[:sequences].contiguous()  # cumulative offsets have one entry more
    ends = starts + lengths
    if is_free_to_read(starts):
        check_values((starts >= 0) & (starts <= q.shape[0]), "b_start_loc must lie within q", wait=True)
        check_values((lengths >= 0) & (ends <= q.shape[0]), "b_seq_len must keep each sequence within q", wait=True)
        check_values(lengths <= longest, "max_input_len must cover the longest sequence", wait=True)
        first, last = (x[lengths > 0].sort().values for x in (starts, ends))
        check_values(last[:-1] <= first[1:], "b_start_loc and b_seq_len must not make sequences overlap", wait=True)
    return starts.to(ends.dtype), ends

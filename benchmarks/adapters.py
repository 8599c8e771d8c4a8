"""What each adapter costs over the operator, and a padded Llama training step with `flashgpt` against `sdpa`.

Run it in a checkout, with the `transformers` extra installed: python -m benchmarks.adapters
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flashgpt
from flashgpt.hardware import Hardware
from flashgpt.huggingface.library import quiet_transformers
from flashgpt.terminal import make_console, make_grid

BATCH, HEADS, KEY_HEADS, DIM, LAYERS = 4, 16, 4, 128, 4
KEPT_SHARES = (1.0, 0.85, 0.7, 0.55)  # of each row of the padded batch
Call = Callable[[], object]


class Race(NamedTuple):
    name: str
    ours: Call
    baseline: Call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    hardware = Hardware.select("cuda" if torch.cuda.is_available() else "cpu", "auto")
    console = make_console()
    console.print(f"{hardware.name}, {hardware.precision}, causal, (batch, heads, seq, dim) =", end=" ")
    console.print(f"({BATCH}, {HEADS}, {arguments.length}, {DIM}); median wall time of calls back to back")

    for columns, races, repeats in (
        (("adapter", "its ms", "operator's ms"), adapter_races(hardware, arguments.length), 10),
        (("Llama training step", "flashgpt ms", "sdpa ms"), training_races(hardware, arguments.length), 1),
    ):
        table = make_grid()
        for column in (*columns, "ratio"):
            table.add_column(column, justify="right" if table.columns else "left")
        for race in races:
            ours, baseline = time_in_turns(race, hardware, arguments.rounds, repeats if hardware.is_gpu else 1)
            table.add_row(race.name, f"{ours:.3f}", f"{baseline:.3f}", f"{ours / baseline:.3f}")
        console.print()
        console.print(table)


def time_in_turns(race: Race, hardware: Hardware, rounds: int, repeats: int) -> list[float]:
    """Median milliseconds of each. They alternate in going first, so that both meet the same clock speeds."""
    times: dict[Call, list[float]] = {race.ours: [], race.baseline: []}
    for turn in range(1 + rounds):
        for call in list(times)[:: 1 if turn % 2 else -1]:
            times[call].append(hardware.time(call, repeats))
    return [1e3 * statistics.median(seconds[1:]) for seconds in times.values()]  # the first turn compiles


def adapter_races(hardware: Hardware, length: int) -> Iterator[Race]:
    """Each adapter against the operator on the same memory, already viewed as the operator takes it."""
    randn = functools.partial(torch.randn, device=hardware.device, dtype=hardware.dtype)
    q, k, v = (randn(BATCH, length, HEADS, DIM) for _ in range(3))
    qkv = torch.stack([q, k, v], dim=2)
    offsets = torch.arange(BATCH + 1, device=hardware.device, dtype=torch.int32) * length
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": length, "max_seqlen_k": length}
    operator = functools.partial(flashgpt.attention, causal=True)
    heads_first, tokens = [x.transpose(1, 2) for x in (q, k, v)], [x.flatten(0, 1) for x in (q, k, v)]

    cases: dict[Any, tuple[list[Tensor], dict[str, Any], list[Tensor], dict[str, Any]]] = {
        flashgpt.scaled_dot_product_attention: (heads_first, {"is_causal": True}, heads_first, {}),
        flashgpt.flash_attn_func: ([q, k, v], {"causal": True}, heads_first, {}),
        flashgpt.flash_attn_qkvpacked_func: ([qkv], {"causal": True}, list(qkv.permute(2, 0, 3, 1, 4)), {}),
        flashgpt.flash_attn_varlen_func: (
            tokens, packing | {"causal": True}, [x.transpose(0, 1)[None] for x in tokens], packing
        ),
    }  # fmt: skip
    for adapter, (inputs, arguments, views, options) in cases.items():
        ours, baseline = functools.partial(adapter, **arguments), functools.partial(operator, **options)
        name = adapter.__name__
        yield Race(f"{name}, forward", functools.partial(ours, *inputs), functools.partial(baseline, *views))
        yield Race(f"{name}, both passes", both_passes(ours, inputs), both_passes(baseline, views))

    lengths = offsets.diff()
    for name, queries in (("prefill", length), ("one query", 1)):
        yield Race(
            f"flash_attn_with_kvcache, {name}",
            functools.partial(
                flashgpt.flash_attn_with_kvcache, q[:, :queries], k, v, cache_seqlens=lengths, causal=True
            ),
            functools.partial(
                operator, heads_first[0][:, :, :queries], *heads_first[1:], kv_lengths=lengths, align="bottom_right"
            ),
        )


def both_passes(function: Callable[..., Tensor], inputs: list[Tensor]) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]
    dout = torch.randn_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, dout)


def training_races(hardware: Hardware, length: int) -> Iterator[Race]:
    """Both passes and AdamW's update, under autocast. The two contestants share one set of weights."""
    flashgpt.register_transformers()
    transformers = quiet_transformers()
    width = HEADS * DIM
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        max_position_embeddings=length,
        use_cache=False,
    )
    with hardware.device:
        model = transformers.LlamaForCausalLM(config).train()
        tokens = torch.randint(config.vocab_size, (BATCH, length))
        kept = torch.arange(length) < torch.tensor(KEPT_SHARES)[:, None] * length
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(implementation: str, mask: Tensor) -> None:
        model.set_attn_implementation(implementation)
        with hardware.autocast():
            loss = model(tokens, attention_mask=mask, labels=tokens.masked_fill(~mask, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for name, mask in (("right padding", kept), ("left padding", kept.flip(1))):
        yield Race(name, functools.partial(step, "flashgpt", mask), functools.partial(step, "sdpa", mask))


if __name__ == "__main__":
    main()

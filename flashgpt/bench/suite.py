"""The built-in cases, and the choice that a command line makes."""

import random
import re
from dataclasses import replace
from typing import Any

from flashgpt.bench.attention import AttentionCase
from flashgpt.bench.case import OURS, Case
from flashgpt.bench.unfused import ScoresCase, SoftmaxCase
from flashgpt.config.bench import BenchConfig, CaseOptions
from flashgpt.errors import UserError
from flashgpt.hardware import Hardware

OPERATORS: dict[str, Any] = {kind.operator: kind for kind in (AttentionCase, SoftmaxCase, ScoresCase)}


def choose_cases(config: BenchConfig, hardware: Hardware) -> list[tuple[Case, list[str]]]:
    """Each case to run, with its implementations."""
    if config.shapes:
        cases = _custom_cases(config, hardware)
    elif config.options != CaseOptions() or config.operator != "attention":
        raise UserError("operator and options describe your own cases: add shapes=[BATCHxHEADSxLENGTHxDIM]")
    else:
        cases = gpu_cases() if hardware.is_gpu else cpu_cases()

    known = list(dict.fromkeys(peer for case in cases for peer in case.peers(hardware.device)))
    peers = known if config.peers is None else config.peers
    for peer in peers:
        if peer not in known:
            raise UserError(f"peers must be among {', '.join(known)}, not {peer!r}")
    try:
        pattern = re.compile(config.cases or "")
    except re.error as error:
        raise UserError(f"cases={config.cases!r} is not a regular expression: {error}") from error
    if not (chosen := [case for case in cases if pattern.search(case.name)]):
        groups = ", ".join(dict.fromkeys(case.name.split()[0] for case in cases))
        raise UserError(f"cases={config.cases!r} matches no name: the names begin with {groups}")
    return [
        (_with_dtype(case, hardware), [OURS, *(peer for peer in case.peers(hardware.device) if peer in peers)])
        for case in chosen
    ]


def gpu_cases() -> list[Case]:
    # As in the FlashAttention papers: 16,384 tokens of a model of width 2,048.
    sweep = [
        _attention(f"dense d{dim} n{length} {masking}", 16384 // length, 2048 // dim, length, dim, causal=causal)
        for dim in (64, 128)
        for masking, causal in (("causal", True), ("full", False))
        for length in (1024, 4096, 16384)
    ]
    decode: dict[str, Any] = {"kv_heads": 8, "queries": 1, "causal": False, "backward": False}
    return [
        *sweep,
        _attention("dense d256 n4096 causal", 4, 8, 4096, 256),
        _attention("dense gpt2 32x12x1024x64", 32, 12, 1024, 64),
        _attention("dense cs336 1x16x16384x64", 1, 16, 16384, 64),
        _attention("dense gqa 32/8 d128 n4096", 4, 32, 4096, 128, kv_heads=8),
        _attention("short 64x6x256x64", 64, 6, 256, 64),
        _attention("short 256x8x128x32", 256, 8, 128, 32),
        _attention("window 1024 d128 n8192", 2, 16, 8192, 128, window=[1024, 0]),
        _attention("window 128 d64 n8192", 2, 32, 8192, 64, window=[128, 0]),
        _packed("varlen prefill 32/8 d128", 32, 128, [613, 1024, 777, 540, 901], kv_heads=8),
        _packed(
            "varlen window32,32 32/8 d128", 32, 128, [613, 1024, 777, 901], kv_heads=8, causal=False, window=[32, 32]
        ),
        _packed("varlen docs 32k d64", 12, 64, _document_lengths(32768)),
        _attention("alibi d128 n8192", 2, 16, 8192, 128, alibi=True),
        _attention("softcap d128 n4096", 4, 16, 4096, 128, softcap=30.0),
        _attention("bias d64 n2048 full", 8, 16, 2048, 64, causal=False, bias=True),
        _attention("dropout d64 n1024", 32, 12, 1024, 64, dropout=0.1),
        _attention("fp32 d64 n4096", 2, 16, 4096, 64, dtype="fp32"),
        _attention("fp32 d128 n1024", 5, 32, 1024, 128, dtype="fp32"),
        _attention("decode b1 32/8 kv32768", 1, 32, 32768, 128, **decode),
        _attention("decode b32 32/8 kv4096", 32, 32, 4096, 128, **decode),
        _attention("fp16 d64 n4096 causal", 4, 32, 4096, 64, dtype="fp16"),
        _attention("fp16 d128 n4096 causal", 4, 16, 4096, 128, dtype="fp16"),
        _attention("fp16 d128 n4096 full", 4, 16, 4096, 128, dtype="fp16", causal=False),
        _attention("untuned odd 3x20x3001x128", 3, 20, 3001, 128),
        _attention("untuned odd 21x12x577x64 full", 21, 12, 577, 64, causal=False),
        _attention("untuned d80 4x32x2048x80", 4, 32, 2048, 80),
        _attention("untuned d96 4x24x2048x96", 4, 24, 2048, 96),
        _attention("untuned b1 1x25x2500x64", 1, 25, 2500, 64),
        _attention("untuned mqa 32/1 d128 n4096", 1, 32, 4096, 128, kv_heads=1),
        _attention("untuned peaked d64 n4096", 4, 32, 4096, 64, peaked=True),
        _attention("untuned peaked d128 n4096", 4, 16, 4096, 128, peaked=True),
        _attention("deterministic d64 n1024", 16, 32, 1024, 64, deterministic=True),
        _attention("deterministic d64 n4096", 4, 32, 4096, 64, deterministic=True),
        _attention("deterministic d128 n4096", 4, 16, 4096, 128, deterministic=True),
        _by_shape("softmax", SoftmaxCase, (8, 12, 512, 512), CaseOptions()),
        _by_shape("softmax", SoftmaxCase, (16, 16, 1024, 1024), CaseOptions()),
        _by_shape("softmax", SoftmaxCase, (1, 32, 4096, 4096), CaseOptions()),
        _by_shape("scores", ScoresCase, (8, 12, 1024, 64), CaseOptions()),
        _by_shape("scores", ScoresCase, (2, 16, 4096, 128), CaseOptions()),
    ]


def cpu_cases() -> list[Case]:
    return [
        _attention("dense 4x8x256x64 causal", 4, 8, 256, 64),
        _attention("dense 1x8x1024x64 full", 1, 8, 1024, 64, causal=False),
        _attention("dense 1x8x1024x64 causal", 1, 8, 1024, 64),
        _attention("dense 1x8x4096x64 causal", 1, 8, 4096, 64),
        _attention("window 128 1x4x2048x64", 1, 4, 2048, 64, window=[128, 0]),
        _packed("varlen docs 2k d64", 4, 64, _document_lengths(2048)),
    ]


def _attention(name: str, batch: int, heads: int, length: int, dim: int, **options: Any) -> Case:
    return AttentionCase(name, (batch, heads, length, dim), CaseOptions(**options))


def _packed(name: str, heads: int, dim: int, documents: list[int], **options: Any) -> Case:
    return _attention(name, 1, heads, sum(documents), dim, documents=documents, **options)


def _by_shape(group: str, kind: Any, shape: tuple[int, ...], options: CaseOptions) -> Case:
    return kind(f"{group} {'x'.join(map(str, shape))}", shape, options)


def _document_lengths(total: int) -> list[int]:
    """Log-normal, like those of web pages: most are short and a few very long."""
    generator, lengths = random.Random(0), list[int]()
    while room := total - sum(lengths):
        lengths.append(min(max(int(400 * generator.lognormvariate(0, 1)), 8), 8192, room))
    return lengths


def _custom_cases(config: BenchConfig, hardware: Hardware) -> list[Case]:
    if config.operator != "attention" and not hardware.is_gpu:
        raise UserError(f"{config.operator} is timed only on a GPU: Triton's interpreter says nothing about speed")
    if config.operator != "attention" and config.options != CaseOptions(dtype=config.options.dtype):
        raise UserError(f"of the options, {config.operator} takes only options.dtype")
    shapes = dict.fromkeys(map(_parse_shape, config.shapes))
    return [_by_shape("custom", OPERATORS[config.operator], shape, config.options) for shape in shapes]


def _parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*){3}", str(text)):
        raise UserError(f"a shape is four sizes above 0, such as 4x16x4096x128, not {text!r}")
    return tuple(map(int, text.split("x")))


def _with_dtype(case: Case, hardware: Hardware) -> Case:
    if case.options.dtype != "auto":
        return case
    return replace(case, options=replace(case.options, dtype=hardware.precision))

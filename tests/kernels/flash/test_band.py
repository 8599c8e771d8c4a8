"""The walk over a band, against the dense mask."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from flashgpt.kernels.flash.band import Band, position_at, walk_of  # noqa: E402

ROWS, STEP, LONGEST = 8, 4, 40
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def record_walks(bands, positions, counts, ROWS: tl.constexpr, STEP: tl.constexpr, LONGEST: tl.constexpr):
    case = tl.program_id(0)
    row = bands + 5 * case
    band = Band(tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3))
    walk = walk_of(band, tl.load(row + 4), ROWS, STEP)
    tl.store(counts + 2 * case, walk.steps)
    tl.store(counts + 2 * case + 1, walk.edges)
    tl.store(positions + case * 16 + tl.arange(0, 16), position_at(walk, tl.arange(0, 16), STEP))


def test_a_walk_covers_what_is_visible_in_the_fewest_steps_and_masks_where_it_must():
    cases = 400
    lengths, low = torch.randint(0, LONGEST, (2, cases)), torch.randint(-50, 20, (cases,))
    first = torch.randint(0, 3, (cases,)) * ROWS
    bands = torch.stack([*lengths, low, low + torch.randint(0, 70, (cases,)), first], dim=1).int().to(DEVICE)
    positions, counts = bands.new_empty(cases, 16), bands.new_empty(cases, 2)
    record_walks[(cases,)](bands, positions, counts, ROWS, STEP, LONGEST)

    inner_steps = 0
    for (own, other, low, high, first), walk, (steps, edges) in zip(
        bands.tolist(), positions.tolist(), counts.tolist(), strict=True
    ):
        seen_by_row = [set(range(max(i + low, 0), min(i + high + 1, other))) for i in range(first, own)[:ROWS]]
        seen = set().union(*seen_by_row)
        blocks = [set(range(position, position + STEP)) for position in walk[:steps]]
        assert steps == max(triton.cdiv(len(seen), STEP), 1)
        assert seen <= set().union(*blocks)
        assert all(block <= row for block in blocks[edges:] for row in seen_by_row)
        inner_steps += steps - edges
    assert inner_steps > cases / 2

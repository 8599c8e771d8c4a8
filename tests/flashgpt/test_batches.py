from dataclasses import replace

import numpy as np
import pytest
import torch

from flashgpt.data.batches import Windows
from flashgpt.data.tokens import TokenStream
from flashgpt.model import NO_TARGET

# Every token is its own position, so a window shows where it came from.
WINDOWS = Windows(TokenStream(np.arange(44), np.array([0, 3, 4, 8, 19, 43])), 8, torch.device("cpu"), True)


def targets_of(parts):
    return [target for part in parts for target in part.targets.flatten().tolist() if target != NO_TARGET]


def test_training_reaches_all_of_its_text():
    (part,) = WINDOWS.micro_batches(WINDOWS.random_starts(400, seed=0, step=1))
    assert set(targets_of([part])) == set(range(1, 44))
    assert torch.equal(part.targets, part.tokens + 1)


def test_a_batch_depends_only_on_the_seed_and_the_step():
    first, again, *others = (WINDOWS.random_starts(4, *key).tolist() for key in [(0, 7), (0, 7), (0, 6), (7, 0)])
    assert first == again
    assert first not in others


@pytest.mark.parametrize("ranks", [1, 2, 4, 7])
@pytest.mark.parametrize("most_rows", [None, 1, 2, 4])
def test_ranks_stay_in_step_and_predict_each_token_once(ranks, most_rows):
    batches = [
        replace(WINDOWS, rank=rank, ranks=ranks).batch(WINDOWS.even_starts(), most_rows) for rank in range(ranks)
    ]
    parts = [part for batch in batches for part in batch.parts]
    assert sorted(targets_of(parts)) == list(range(1, 44))
    assert {batch.targets for batch in batches} == {43}
    assert len({len(batch.parts) for batch in batches}) == len({part.tokens.shape for part in parts}) == 1
    assert len(parts[0].tokens) <= (most_rows or 6)


def test_a_short_validation_is_spread_over_the_held_out_text():
    assert WINDOWS.even_starts(2).tolist() == [0, 24]


def test_documents_begin_at_each_row_and_each_separator():
    (part,) = WINDOWS.micro_batches(np.array([0, 12, 20]))
    assert part.documents.offsets.tolist() == [0, 3, 4, 8, 15, 16, 24]
    assert part.documents.positions.tolist() == [[0, 1, 2, 0, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5, 6, 0], [*range(8)]]


def test_nothing_is_packed_without_the_mask_or_for_one_document():
    one_document = replace(WINDOWS, stream=TokenStream(np.arange(44), np.array([0, 43])))
    for windows in (replace(WINDOWS, document_mask=False), one_document):
        assert next(windows.micro_batches(np.array([0]))).documents is None


def test_for_a_gpu_empty_documents_give_all_parts_one_shape(monkeypatch):
    monkeypatch.setattr(Windows, "_to_device", lambda _, array: torch.from_numpy(array))
    starts = np.array([0, 2, 20, 30])
    plain, padded = (replace(WINDOWS, device=torch.device(name)).batch(starts, 2).parts for name in ("cpu", "cuda"))
    assert [len(part.documents.offsets) for part in (*plain, *padded)] == [3 + 5, 3, 3 + 8, 3 + 8]
    for one, other in zip(plain, padded, strict=True):
        assert torch.equal(one.documents.offsets, other.documents.offsets.unique_consecutive())
        assert torch.equal(one.documents.positions, other.documents.positions)

import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from flashgpt.config.schema import DataConfig
from flashgpt.data.batches import Batches
from flashgpt.data.corpus import Corpus, load_corpus
from flashgpt.errors import UserError

TEXT = "".join(f"Ligne {number}: déjà vu, “quoted”.\n" for number in range(40))


def load(path, **options):
    return load_corpus(DataConfig(str(path), **options), context=8)


def all_bytes(corpus):
    return corpus.train.tobytes() + corpus.validation.tobytes()


def counting_batches(seed=0, size=4):
    """Every token is its own position, so a window shows where it came from."""
    return Batches(Corpus(None, np.arange(40), np.arange(40, 121), None), size, 8, seed, torch.device("cpu"))


def test_the_default_corpus_is_the_standard_library_in_order():
    sources = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    expected = b"".join(source + b"\xff" for source in dict.fromkeys(sources) if source.strip())
    assert all_bytes(load_corpus(DataConfig(), context=128)) == expected


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r")])
def test_how_a_file_was_saved_changes_nothing(encoding, newline):
    Path("clean.txt").write_text(TEXT, encoding="utf-8")
    Path("mon été, [1].txt").write_text(TEXT, encoding=encoding, newline=newline)
    corpus = load("mon été, [1].txt")
    assert all_bytes(corpus) == TEXT.encode() + b"\xff"
    assert corpus.summary.fingerprint == load("clean.txt").summary.fingerprint


def test_other_text_has_another_fingerprint():
    Path("a").write_text(TEXT, encoding="utf-8")
    Path("b").write_text(TEXT.replace("39", "93"), encoding="utf-8")
    assert load("a").summary.fingerprint != load("b").summary.fingerprint


@pytest.mark.parametrize(
    ("encoding", "cause"), [("cp1252", "line 3, is not UTF-8"), ("utf-16", "not UTF-8"), ("utf-16-le", "not UTF-8")]
)
def test_other_encodings_are_named_with_the_file(encoding, cause):
    Path("old.txt").write_text("one\ntwo\n" + TEXT, encoding=encoding)
    with pytest.raises(UserError, match=f"old.txt.*{cause}"):
        load("old.txt")


def test_a_folder_is_its_visible_files_in_order_with_copies_counted_once():
    files = {"b.txt": "b", "a/deep.md": "a", "copy of b.txt": "b", "empty": "", ".git/config": "x", ".DS_Store": "\0"}
    for name, letter in files.items():
        path = Path(".notes", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(letter * 100)
    assert all_bytes(load(".notes")) == b"a" * 100 + b"\xff" + b"b" * 100 + b"\xff"
    assert all_bytes(load(".notes", pattern="**/*.md")) == b"a" * 100 + b"\xff"


def test_training_reaches_all_of_its_text_and_none_of_the_held_out_text():
    batches = [counting_batches().train(step) for step in range(100)]
    assert {int(token) for batch in batches for token in torch.cat(batch).flatten()} == set(range(40))
    assert all(torch.equal(batch.targets, batch.tokens + 1) for batch in batches)


def test_a_batch_depends_only_on_the_seed_and_the_step():
    used = counting_batches()
    earlier = used.train(6).tokens
    assert torch.equal(used.train(7).tokens, counting_batches().train(7).tokens)
    assert not torch.equal(used.train(7).tokens, earlier)
    assert not torch.equal(used.train(7).tokens, counting_batches(seed=1).train(7).tokens)


@pytest.mark.parametrize("seed", [0, 1])
def test_validation_scores_each_held_out_token_once_whatever_the_seed(seed):
    targets = torch.cat([batch.targets for batch in counting_batches(seed).validation(count=99)])
    assert targets.flatten().tolist() == list(range(41, 121))


def test_a_short_validation_is_spread_over_the_held_out_text():
    (batch,) = counting_batches(size=2).validation(count=1)
    assert batch.tokens[:, 0].tolist() == [40, 80]

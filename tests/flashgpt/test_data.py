import hashlib
import json
import os
import pickle
import sysconfig
import threading
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from flashgpt.config.compose import compose
from flashgpt.config.schema import DataConfig
from flashgpt.data import documents, text, tokens
from flashgpt.data.corpus import load_corpus
from flashgpt.errors import UserError

LINES = [f"Ligne {number}: déjà vu, “quoted”.\n" for number in range(40)]
TEXT = "".join(LINES)
RECORDS = [json.dumps({"id": number, "body": line}, ensure_ascii=False) for number, line in enumerate(LINES)]


def load(path, **options):
    return load_corpus(DataConfig(str(path), **options), context=8)


def write(name, content, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content, **{"encoding": "utf-8"} | options)
    return name


def all_tokens(corpus):
    return [*corpus.train.tokens.tolist(), *corpus.validation.tokens.tolist()]


def documents_in(token_list):
    return [part.decode() for part in bytes(token_list).split(b"\xff") if part]


def test_the_default_corpus_is_the_standard_library_in_order():
    sources = [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    expected = [source for source in dict.fromkeys(sources) if source.strip()]
    assert documents_in(all_tokens(load_corpus(DataConfig(), context=128))) == expected


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r")])
def test_how_a_file_was_saved_changes_nothing(encoding, newline):
    corpus = load(write("mon été, [1].txt", TEXT, encoding=encoding, newline=newline))
    assert bytes(all_tokens(corpus)) == b"\xff" + TEXT.encode() + b"\xff"
    assert corpus.summary.fingerprint == load(write("clean.txt", TEXT)).summary.fingerprint

    records = write("mon été.JSONL", "\n" + "\n  \n".join(RECORDS), encoding=encoding, newline=newline)
    assert documents_in(all_tokens(load(records, column="body"))) == LINES


def test_files_json_lines_and_parquet_give_the_same_corpus():
    for number, line in enumerate(LINES):
        write(f"folder/{number:02}.txt", line)
    write("all.jsonl", "\n".join(RECORDS))
    pyarrow.parquet.write_table(pyarrow.table({"id": range(40), "body": LINES}), "all.parquet", row_group_size=7)
    corpora = [load(path, column="body") for path in ("folder", "all.jsonl", "all.parquet")]
    assert [documents_in(all_tokens(corpus)) for corpus in corpora] == [LINES] * 3
    assert len({corpus.summary.fingerprint for corpus in corpora}) == 1


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1), ("utf-16-le", 1)])
def test_other_encodings_are_named_with_the_file_and_the_line(monkeypatch, encoding, line):
    monkeypatch.setattr(documents, "CHUNK_CHARACTERS", 5)
    with pytest.raises(UserError, match=f"old.txt', line {line}, is not UTF-8"):
        load(write("old.txt", "one\ntwo\n" + TEXT, encoding=encoding))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"body": "cut', "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('["a list"]', "is not one JSON object"),
        ('{"text": "a"}', r"has no 'body': set data.column to one of \['text'\]"),
        ('{"body": null}', "has null for 'body'"),
        ('{"body": 7}', "has int for 'body'"),
        ('{"body": "\\ud83d"}', "has half of a surrogate pair"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_named_with_the_file_and_the_line(record, cause):
    with pytest.raises(UserError, match=f"'bad.jsonl', line 3, {cause}"):
        load(write("bad.jsonl", "\n".join([RECORDS[0], "", record, *RECORDS])), column="body")


def test_bad_parquet_is_named_with_the_file_and_the_row():
    pyarrow.parquet.write_table(pyarrow.table({"body": ["a", None]}), "a.parquet")
    with pytest.raises(UserError, match=r"'a.parquet', row 2, has null"):
        load("a.parquet", column="body")
    with pytest.raises(UserError, match=r"has no 'text': set data.column to one of \['body'\]"):
        load("a.parquet")
    with pytest.raises(UserError, match=r"'b.parquet' cannot be read as Parquet"):
        load(write("b.parquet", TEXT))


def test_a_folder_or_a_glob_is_its_visible_files_in_order_with_copies_counted_once():
    files = {"b.txt": "b", "a/deep.md": "a", "copy of b.txt": "b", "blank": " ", ".git/config": "x", ".DS_Store": "\0"}
    for name, letter in files.items():
        write(f".notes [1]/{name}", letter * 100)
    for path, options, letters in [
        ("", {}, "ab"),
        ("", {"deduplicate": False}, "abb"),
        ("", {"pattern": "**/*.md"}, "a"),
        ("/*.txt", {}, "b"),
        ("/**", {}, "ab"),
    ]:
        assert documents_in(all_tokens(load(f".notes [1]{path}", **options))) == [letter * 100 for letter in letters]
    assert "2 documents (1 more left out as exact copies)" in str(load(".notes [1]").summary)


@pytest.mark.parametrize("deduplicate", [True, False])
def test_validation_files_and_copies_of_their_documents_are_never_trained_on(deduplicate):
    write("data/train.jsonl", "\n".join(RECORDS[:35]))
    write("data/val.jsonl", "\n".join(RECORDS[30:]))
    corpus = load("data", validation_path="data/val.jsonl", column="body", deduplicate=deduplicate)
    assert documents_in(corpus.train.tokens) == LINES[:30]
    assert documents_in(corpus.validation.tokens) == LINES[30:]


@pytest.mark.parametrize("fraction", [0.1, 0.101, 0.102, 0.5])
def test_every_tokenizer_holds_out_the_same_end_of_the_text(monkeypatch, fraction):
    monkeypatch.setattr(text, "BLOCK_BYTES", 16)
    whole = TEXT + "日本語" * 100
    held_out = set()
    for tokenizer in ("bytes", "characters"):
        corpus = load(write("a.txt", whole), tokenizer=tokenizer, validation_fraction=fraction)
        train = "".join(corpus.tokenizer.decode(corpus.train.tokens[1:]))
        validation = "".join(corpus.tokenizer.decode(corpus.validation.tokens[:-1]))
        assert train + validation == whole
        held_out.add(validation)
    assert [len(part.encode()) for part in held_out] == [pytest.approx(fraction * len(whole.encode()), abs=4)]


def test_text_is_tokenized_once_for_each_content_and_tokenizer(monkeypatch):
    calls, tokenize = [], tokens._tokenize
    monkeypatch.setattr(tokens, "_tokenize", lambda *arguments: calls.append(1) or tokenize(*arguments))

    def tokenizes(path, **options):
        calls.clear()
        load(path, cache_dir="cache", **options)
        return bool(calls)

    assert tokenizes(write("a.txt", TEXT))
    assert not tokenizes("a.txt")
    assert not tokenizes(write("moved.txt", TEXT))
    assert tokenizes("a.txt", tokenizer="characters")
    before = Path("a.txt").stat()
    write("a.txt", TEXT.replace("39", "93"))
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenizes("a.txt")


def test_tokenizing_that_is_cut_short_leaves_nothing_to_be_mistaken_for_a_corpus(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tokens, "_tokenize", interrupt)
        load(write("a.txt", TEXT), cache_dir="cache")
    assert documents_in(all_tokens(load("a.txt", cache_dir="cache"))) == [TEXT]


def test_memory_does_not_grow_with_the_text():
    def peak(megabytes):
        write("big.txt", "a few words " * (megabytes * 2**20 // 12))
        tracemalloc.start()
        try:
            load("big.txt", cache_dir="cache")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < peak(4) + 2**20


def write_nanogpt_folder(meta):
    write("nano/input.txt", "not to be read")
    np.array([0, 1, 2] * 20, dtype=np.uint16).tofile("nano/train.bin")
    np.array([2, 1] * 10, dtype=np.uint16).tofile("nano/val.bin")
    if meta:
        Path("nano/meta.pkl").write_bytes(pickle.dumps(meta))


def test_nanogpts_folder_is_read_with_its_split_and_its_characters():
    write_nanogpt_folder({"vocab_size": 3, "itos": dict(enumerate("é b")), "stoi": {}})
    corpus = load("nano")
    assert "".join(corpus.tokenizer.decode(corpus.train.tokens)) == "é b" * 20
    assert "".join(corpus.tokenizer.decode(corpus.validation.tokens)) == "b " * 10
    alone = load("nano/train.bin", validation_fraction=0.25)
    assert (len(alone.train), all_tokens(alone)) == (45, [0, 1, 2] * 20)


@pytest.mark.parametrize(
    ("meta", "options", "cause"),
    [
        (None, {}, "name the tokenizer that made it"),
        ({"itos": dict(enumerate("a"))}, {}, "holds the token 2"),
        ({"itos": dict(enumerate("abc"))}, {"tokenizer": "bytes"}, "not with this tokenizer"),
        ({"itos": Path()}, {}, "it refers to pathlib"),
    ],
)
def test_token_files_that_do_not_fit_their_tokenizer_are_refused(meta, options, cause):
    write_nanogpt_folder(meta)
    with pytest.raises(UserError, match=cause):
        load("nano", **options)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address of the working directory."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_is_checked_and_made_once(served):
    def download(*overrides):
        config = compose("train", ["data=shakespeare", f"data.url={served}/a.txt", "data.cache_dir=cache", *overrides])
        return documents_in(all_tokens(load_corpus(config.data, 8)))

    right_hash = f"data.sha256={hashlib.sha256(TEXT.encode()).hexdigest()}"
    with pytest.raises(UserError, match=r"404.*data\.path=FILE"):
        download(right_hash)
    write("a.txt", TEXT, newline="\n")
    with pytest.raises(UserError, match=r"is not the expected file.*86c4e6aa"):
        download()
    assert download(f"data.path={write('local.txt', TEXT * 2)}") == [TEXT * 2]
    assert download(right_hash) == [TEXT]
    Path("a.txt").unlink()
    assert download(right_hash) == [TEXT]

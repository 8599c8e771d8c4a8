"""Runs the examples of each page in turn, in a folder that has the files they name."""

import json
import os
import pickle
import re
import shlex
import string
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import flashgpt

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^ *```(sh|python)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]

NOT_RUN = {
    r"--nproc-per-node=[3-9]|training_speed|peers=\[fa4|shapes=\[\d+x\d+x\d{4}": "needs GPUs",
    r"data=shakespeare": "downloads from GitHub",
    r"pip install|pytest|\.ci/run": "is a step of .ci/run",
}
# What is added to a command that would take minutes.
SHORTENED = {
    r"train.*(triton|init_from|steps=\d{4}|gpt2)": "train.steps=2 train.eval_windows=1 sample.tokens=2",
    r"compare(?!.*runs=)": "train.steps=2 train.eval_windows=1 train.context=16 compare.contexts=[]",
    r"bench\b(?!.*redraw=)": "shapes=[1x2x64x32] peers=[] rounds=1",
    r"benchmarks.adapters": "--length 8 --rounds 1",
}


@pytest.fixture
def files():
    lines = [f"The square of {n} is {n * n}, and its cube is {n**3}.\n" for n in range(1000)]
    for folder in ("notes", "shards", "nanoGPT/data/shakespeare_char"):
        Path(folder).mkdir(parents=True)
    for name in ("book.txt", "another-book.txt", "notes/monday.md"):
        Path(name).write_text("".join(lines))
    for name, part in (("train.jsonl", lines[:800]), ("val.jsonl", lines[800:])):
        Path(name).write_text("".join(json.dumps({"text": line}) + "\n" for line in part))
    pq.write_table(pa.table({"content": lines}), "shards/0.parquet")
    prepared, alphabet = Path("nanoGPT/data/shakespeare_char"), dict(enumerate(string.ascii_letters))
    (prepared / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(alphabet), "itos": alphabet}))
    for name in ("train.bin", "val.bin"):
        (np.arange(5000, dtype=np.uint16) % len(alphabet)).tofile(prepared / name)


@pytest.fixture
def shell(command, monkeypatch):
    """Our own commands run in this process, which saves importing PyTorch for each."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def run(line):
        words = shlex.split(line.replace("python train.py", "flashgpt train"), comments=True)
        if not words or any(re.search(pattern, " ".join(words)) for pattern in NOT_RUN):
            return
        for folder in re.findall(r"(?<!out_dir=)(outputs/\w+)", " ".join(words)):
            if not Path(folder).exists():  # the example takes an earlier run for granted
                run(f"flashgpt {'bench' if 'bench' in words else 'train'} out_dir={folder}")
        for pattern, additions in SHORTENED.items():
            if re.search(rf"^\S+ (-m )?{pattern}", " ".join(words)):
                words += additions.split()
        if words[0] == "flashgpt":
            status, out, err = command(*words[1:])
        else:
            process = subprocess.run(words, capture_output=True, text=True, timeout=600)
            status, out, err = process.returncode, process.stdout, process.stderr
        assert status == 0, f"{line}\n{out}\n{err}"

    return run


@pytest.mark.docs
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, files, shell):
    names = {"flashgpt": flashgpt, **dict(zip("qkv", torch.randn(3, 1, 2, 16, 8), strict=True))}
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(textwrap.dedent(text), page.name, "exec"), names)
        else:
            for line in text.replace("\\\n", " ").splitlines():
                shell(line)


def test_links_lead_to_files():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from flashgpt.data.tokenizers import ByteTokenizer
from flashgpt.inference import sample
from flashgpt.model import AttentionConfig
from flashgpt.trained import open_trained

GREEDY = ["sample", "run=run", "device=cpu", "temperature=0", "prompt=def "]


def test_greedy_output_is_the_same_without_the_cache_and_past_the_context(sharp_run, command):
    sharp_run("model=llama_tiny")
    cached = command(*GREEDY, "tokens=50")
    assert cached == command(*GREEDY, "tokens=50", "cache=false", "attention=naive")
    assert cached == command(*GREEDY, "tokens=50", "temperature=5", "top_k=1")
    assert cached == command(*GREEDY, "tokens=50", "temperature=5", "top_p=1e-9")
    assert len(cached.out) > 40


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter runs only where there is no GPU")
def test_triton_samples_through_the_decode_kernel(sharp_run, command, monkeypatch):
    pytest.importorskip("triton")
    from flashgpt.kernels.flash import portable

    answers, is_decoding = [], portable.is_decoding
    monkeypatch.setattr(portable, "is_decoding", lambda problem: answers.append(is_decoding(problem)) or answers[-1])
    sharp_run("model=llama_tiny", "model.window=4", "model.sinks=true")
    assert command(*GREEDY, "tokens=5", "attention=triton") == command(*GREEDY, "tokens=5", "cache=false")
    assert set(answers) == {True}


def test_a_seed_repeats_a_sample(sharp_run, command):
    sharp_run()
    first, again, other = (command("sample", "run=run", "device=cpu", "tokens=20", f"seed={n}") for n in (1, 1, 2))
    assert first == again != other


def test_text_is_shown_as_soon_as_it_is_whole_and_ends_with_the_document(sharp_run, command, monkeypatch, capfd):
    shown = []

    def scripted(*_, **__):
        for token in [*"é\x1b".encode(), ByteTokenizer().separator, *b"never"]:
            shown.append(capfd.readouterr().out)
            yield token

    sharp_run()
    monkeypatch.setattr(sample, "generate", scripted)
    assert command(*GREEDY).out == "\n"
    assert shown == ["def ", "", "é", "\\x1b"]


@pytest.mark.parametrize("prompt", ['"Eh bien, mon prince"', "l'été, ${x} [b] a=b!", "null", "two\nlines"])
def test_a_prompt_is_taken_as_typed_or_from_a_file(sharp_run, command, prompt):
    sharp_run()
    Path("prompt.txt").write_text(prompt, encoding="utf-8-sig", newline="\r\n")
    typed, from_file = (
        command(*GREEDY[:-1], "tokens=3", arg) for arg in (f"prompt={prompt}", "prompt_file=prompt.txt")
    )
    assert typed.out.startswith(prompt)
    assert typed == from_file


def test_sampling_needs_neither_the_data_nor_the_cache(sharp_run, command):
    Path("a.txt").write_text("def été(): pass\n" * 50, encoding="utf-8")
    sharp_run("data.path=a.txt", "data.tokenizer=characters", "data.cache_dir=cache", "model.min_vocab_size=99")
    before = command(*GREEDY)
    Path("a.txt").write_text("other characters")
    shutil.rmtree("cache")
    assert command(*GREEDY) == before
    assert set(before.out) <= set("def été(): pass\n")


def test_eval_scores_every_token_of_every_document_once(sharp_run, command):
    sharp_run()
    documents = ["déjà vu", "one", "déjà vu"]
    Path("new.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in documents))
    model = open_trained("run").build(AttentionConfig("naive"), torch.device("cpu"))
    rows = [torch.tensor([255, *text.encode(), 255]) for text in documents]
    nats = sum(F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="sum").item() for row in rows)

    options = ["eval", "run=run", "device=cpu", "data.path=new.jsonl"]
    scores = json.loads(command(*options, "json=true").out)
    expected = {"loss": nats / 24, "perplexity": math.exp(nats / 24), "bits_per_byte": nats / math.log(2) / 21}
    assert scores == pytest.approx(expected | {"tokens": 24, "bytes": 21, "context": 32}, rel=1e-5)
    assert f"bits per byte  {scores['bits_per_byte']:.4f}" in command(*options).out
    assert json.loads(command(*options, "json=true", "data.document_mask=false").out)["loss"] != scores["loss"]
    short = [json.loads(command(*options, "json=true", "context=5", f"batch_size={rows}").out) for rows in (1, 3)]
    assert short[0] == pytest.approx(short[1])
    assert short[0]["tokens"] == 24


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("sample", "name the model"),
        ("sample run=outputs/typo", "is not a folder"),
        ("sample run=run/typo", "is not a folder"),
        ("sample run=gpt2", "such as openai-community/gpt2"),
        ("sample run=run checkpoint=first", "checkpoint must be one of"),
        ("sample run=run top_p=0", "top_p must be above 0"),
        ("sample run=run top_k=0", "top_k must be at least 1"),
        ("sample run=run temperature=-1", "temperature must be at least 0"),
        ("sample run=run device=tpu", "device must be one of"),
        ("sample run=run sample.prompt=a", "did you mean prompt?"),
        ("sample run=run prompt=é", "cannot read 'é'"),
        ("sample run=run prompt=\udce9", "not UTF-8"),
        ("sample run=run prompt_file=missing", "missing"),
        ("sample run=run attention=sdpa", "does not support softcap"),
        ("eval run=run", "name the text"),
        ("eval run=run data.path=empty.txt", "is empty"),
        ("eval run=run data.path=a.txt context=33", "at most the model's, 32"),
        ("eval run=run data.path=a.txt attention=sdpa", "does not support softcap"),
        ("export run=run", "cannot express model.softcap=5.0"),
        ("export run=run out_dir=", "out_dir is empty"),
        ("export run=run out_dir=run", "never overwrites"),
    ],
)
def test_bad_input_gets_one_line(sharp_run, command, refused, argv, cause):
    Path("a.txt").write_text("a few words " * 50)
    Path("empty.txt").touch()
    sharp_run("data.path=a.txt", "data.tokenizer=characters", "model.softcap=5")
    assert cause in refused(command(*argv.split()))

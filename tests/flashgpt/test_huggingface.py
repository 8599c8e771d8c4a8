import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from flashgpt.checkpoint import Checkpoint
from flashgpt.config.schema import DataConfig
from flashgpt.data import text
from flashgpt.data.corpus import load_corpus
from flashgpt.model import AttentionConfig
from flashgpt.trained import open_trained

PHRASE = "Il était  une fois, “déjà” 日本語 ÿ\n\n\tand 12 more words. "
TEXT = "".join(f"{number} {PHRASE}" for number in range(40))
PROSE = (
    "The ferry left the harbour at dawn, and by noon the coast had sunk behind us. Marie, who had never been to sea, "
    "stood at the rail with a cup of coffee and counted the gulls. “How far is it now?” she asked. The captain looked "
    "at his chart, then at the sky, and said that with this wind they should see the lighthouse before 9 o'clock."
)


def our_logits(name, tokens):
    with torch.no_grad():
        return open_trained(name).build(AttentionConfig(), torch.device("cpu"))(tokens)


def their_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def save_tokenizer(style):
    """Trains one in the style of GPT-2's, or of Llama 2's, which marks the start of a text and opens it with <s>."""
    Path("a.txt").write_text(TEXT, encoding="utf-8")
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False) if style == "gpt2" else pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.ByteLevel() if style == "gpt2" else decoders.Metaspace()
    specials = [] if style == "gpt2" else ["<s>", "</s>"]
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=80, special_tokens=specials))
    if style == "llama":
        tokenizer.normalizer = normalizers.Prepend("▁")
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(5)
    tokenizer.save("tokenizer.json")
    tokenizer.no_truncation()
    return tokenizer


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_long_document_is_tokenized_as_if_in_one_piece(monkeypatch, style):
    monkeypatch.setattr(text, "BLOCK_BYTES", 50)
    expected = save_tokenizer(style).encode(TEXT).ids
    Path("b.txt").write_text(PHRASE, encoding="utf-8")
    corpus = load_corpus(DataConfig("a.txt", tokenizer="tokenizer.json", validation_path="b.txt"), context=4)
    separator = corpus.tokenizer.separator
    assert corpus.train.tokens.tolist() == [separator, *expected, separator]
    prompt = corpus.tokenizer.encode("0 Il").tolist()
    assert "0 Il" + "".join(corpus.tokenizer.decode(expected[len(prompt) :], after=prompt)) == TEXT


def test_a_special_token_within_a_document_does_not_end_it():
    save_tokenizer("llama")
    Path("chat.txt").write_text("une fois</s>" * 50)
    corpus = load_corpus(DataConfig("chat.txt", tokenizer="tokenizer.json"), context=4)
    assert (corpus.train.tokens == corpus.tokenizer.separator).sum() > 40
    assert corpus.train.separators.tolist() == [0]


@pytest.mark.parametrize(
    ("options", "their_class"),
    [
        ("", "GPT2LMHeadModel"),
        (
            "model.bias=true model.activation=gelu model.tie_embeddings=false data.tokenizer=characters",
            "GPT2LMHeadModel",
        ),
        ("model=llama_tiny model.rope_theta=50 model.norm_eps=0.1 data.tokenizer=tokenizer.json", "LlamaForCausalLM"),
        ("model=llama_tiny model.bias=true model.tie_embeddings=false model.min_vocab_size=300", "LlamaForCausalLM"),
        ("model=llama_tiny model.window=5", "MistralForCausalLM"),
    ],
)
def test_an_export_has_the_same_tokens_and_logits_there_and_back(sharp_run, command, options, their_class):
    save_tokenizer("llama")
    sharp_run("data.path=a.txt", *options.split())
    result = command("export", "run=run")
    assert (result.status, result.err) == (0, "")

    ours, theirs = open_trained("run").tokenizer, transformers.AutoTokenizer.from_pretrained("run/huggingface")
    tokens = ours.encode(PHRASE).tolist()
    assert theirs(PHRASE).input_ids == tokens == open_trained("run/huggingface").tokenizer.encode(PHRASE).tolist()
    assert theirs.decode(tokens, skip_special_tokens=True) == PHRASE
    assert theirs.eos_token_id == ours.separator

    model, batch = their_model("run/huggingface"), torch.tensor([tokens[:32]])
    assert type(model).__name__ == their_class
    torch.testing.assert_close(model(batch).logits, our_logits("run", batch))
    torch.testing.assert_close(our_logits("run/huggingface", batch), our_logits("run", batch))


@pytest.mark.parametrize(
    "options",
    [
        "model.alibi=true",
        "model.sinks=true",
        "model.window=4",
        "model.kv_heads=1",
        "model.positions=none",
        "model.norm=rms",
        "model=llama_tiny model.activation=gelu",
        "model=llama_tiny model.window=4 model.bias=true",
    ],
)
def test_an_export_names_what_transformers_cannot_express(sharp_run, command, refused, options):
    sharp_run(*options.split())
    assert f"cannot express {options.split()[-1]}\n" in refused(command("export", "run=run")).lower()
    assert not Path("run/huggingface").exists()


def test_with_no_prompt_an_export_of_one_document_begins_where_sample_does(sharp_run, command):
    Path("book.txt").write_text(TEXT, encoding="utf-8")
    sharp_run("data.path=book.txt")
    assert command("export", "run=run").status == 0
    first = their_model("run/huggingface").generate(max_new_tokens=1)[0, 0]
    assert [first] == open_trained("run").tokenizer.encode("\n").tolist()


@pytest.fixture
def published(sharp_run, command):
    """A Hugging Face folder named `model`."""

    def make(*options):
        sharp_run(*options)
        assert command("export", "run=run", "out_dir=model").status == 0

    return make


@pytest.mark.parametrize("source", ["model", "run"])
def test_a_run_starts_from_trained_weights_and_then_needs_them_no_more(published, command, source):
    published()
    weights = Checkpoint.find("run").weights()
    options = ["device=cpu", "wandb.mode=disabled", "train.steps=2", "sample.tokens=3", "out_dir=new"]
    result = command("train", f"init_from={source}", "model.context=16", "train.stop_at=1", *options)
    assert result.status == 0, result.err
    shutil.rmtree(source)
    assert command("train", "resume=new").status == 0

    tuned = Checkpoint.find("new")
    assert (tuned.step, tuned.config.optimizer.lr, tuned.config.model.width) == (2, 5e-5, 32)
    weights["position_embedding.weight"] = weights["position_embedding.weight"][:16]
    for name, weight in weights.items():
        assert 0 < (tuned.weights()[name] - weight).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.heads=4", "model.heads was 2 and is now 4"),
        ("model=small", "do not fit another model"),
        ("model.context=33", "at most 32"),
        ("data.tokenizer=characters", "its own tokenizer"),
    ],
)
def test_trained_weights_refuse_another_model(sharp_run, command, refused, override, cause):
    sharp_run()
    assert cause in refused(command("train", "init_from=run", override))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen2"}, "model_type=qwen2"),
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"head_dim": 8}, "head_dim=8"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "linear"),
        ({"num_hidden_layers": 3}, "has no weights for model.layers.2"),
    ],
)
def test_a_model_that_we_cannot_express_is_refused_by_name(published, command, refused, change, cause):
    published("model=llama_tiny")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in refused(command("sample", "run=model"))


@pytest.mark.hub
def test_gpt2_is_the_same_function_where_fp32_is_too_coarse_to_tell():
    """On this repetitive text, transformers' own fp32 logits are 4e-3 from its float64 ones."""
    name = "openai-community/gpt2"
    trained = open_trained(name)
    tokens = torch.tensor([trained.tokenizer.encode(PHRASE * 8).tolist()])
    model = trained.build(AttentionConfig(), torch.device("cpu")).double().requires_grad_(False)
    torch.testing.assert_close(model(tokens), their_model(name).double()(tokens).logits, rtol=0, atol=1e-9)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_matches_transformers(command, name):
    model, tokenizer = their_model(name), transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor([tokenizer(PROSE).input_ids])
    torch.testing.assert_close(our_logits(name, tokens), model(tokens).logits, rtol=0, atol=1e-3)

    prompt = "Well, the café in Paris is"
    expected = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    result = command("sample", f"run={name}", f"prompt={prompt}", "temperature=0", "tokens=12")
    assert result.out == tokenizer.decode(expected[0]) + "\n"

    Path("a.txt").write_text(TEXT * 30, encoding="utf-8")
    options = ["train.steps=1", "train.context=16", "train.eval_windows=2", "sample.tokens=0", "wandb.mode=disabled"]
    assert command("train", f"init_from={name}", "data.path=a.txt", "out_dir=run", *options).status == 0
    assert command("export", "run=run").status == 0
    exported = transformers.AutoTokenizer.from_pretrained("run/huggingface")
    assert (exported(TEXT).input_ids, exported.chat_template) == (tokenizer(TEXT).input_ids, tokenizer.chat_template)
    logits = their_model("run/huggingface")(tokens).logits
    torch.testing.assert_close(our_logits("run", tokens), logits, rtol=0, atol=1e-3)
    shutil.rmtree("run")  # two gigabytes

    Path("b.txt").write_text(PHRASE, encoding="utf-8")
    stream = load_corpus(DataConfig("a.txt", tokenizer=name, validation_path="b.txt"), context=4).train
    assert stream.tokens[1:-1].tolist() == tokenizer(TEXT * 30).input_ids

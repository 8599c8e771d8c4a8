"""`attn_implementation="flashgpt"` against the eager attention of `transformers`, on the GPU when there is one."""

import copy
import functools
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, masking_utils

import flashgpt
from flashgpt import UnsupportedError
from flashgpt.huggingface import attention as interface
from flashgpt.huggingface import library, masks
from tests.kernels.support import DEVICE, indices, randn

LENGTH, WINDOW = 24, 6
# One head dim for all, so that a GPU compiles few kernels. Large weights make the attention far from uniform.
TINY = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
TINY |= {"initializer_range": 0.1, "bos_token_id": None, "eos_token_id": None}
LLAMA = {"num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 32}
MODELS = {
    "gpt2": {"n_inner": 32, "scale_attn_by_inverse_layer_idx": True},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": WINDOW},
    "gemma2": LLAMA | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0},
    "gpt_oss": LLAMA | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": {"intermediate_size": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "vit": {"intermediate_size": 32, "image_size": 20, "patch_size": 4},
    "pixtral": {"intermediate_size": 32, "image_size": 20, "patch_size": 4},
}
DECODERS = ["gpt2", "llama", "mistral", "gemma2", "gpt_oss"]
HIDDEN = {"none": (), "left": range(7), "right": range(LENGTH - 9, LENGTH), "holes": (0, 4, 5, 11)}


@pytest.fixture(autouse=True)
def registered():
    flashgpt.register_transformers()


@pytest.fixture
def calls(monkeypatch):
    """The options with which the layers call the operator."""
    seen = []

    def recording(*inputs, **options):
        seen.append({name: value for name, value in options.items() if value is not None})
        return flashgpt.attention(*inputs, **options)

    monkeypatch.setattr(interface, "attention", recording)
    return seen


@functools.cache
def tiny(kind, auto_class=None, **changes):
    """The same model with our attention and with eager attention."""
    auto_class = auto_class or (AutoModelForCausalLM if kind in DECODERS else AutoModel)
    config, models = AutoConfig.for_model(kind, **TINY | MODELS[kind] | changes), []
    for name in ("flashgpt", "eager"):
        torch.manual_seed(0)
        model = auto_class.from_config(copy.deepcopy(config), attn_implementation=name, experts_implementation="eager")
        assert model.config._attn_implementation == name
        models.append(model.to(DEVICE).eval())
    return models


def make_batch(padding="none", vocab_size=64):
    kept = torch.ones(2, LENGTH, dtype=torch.long, device=DEVICE)
    kept[1, list(HIDDEN[padding])] = 0
    return {"input_ids": torch.randint(3, vocab_size, kept.shape, device=DEVICE), "attention_mask": kept}


def assert_near(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def compare_passes(models, inputs, real=..., their_inputs=None):
    """Outputs at the `real` tokens, and every gradient. Eager attention gives a query that sees nothing any values."""
    results = []
    for model, given in zip(models, (inputs, their_inputs or inputs), strict=True):
        out = model(**given)[0][real]
        weights = torch.arange(out.numel(), device=DEVICE).view(out.shape).sin()
        gradients = torch.autograd.grad(out, list(model.parameters()), weights, materialize_grads=True)
        results.append((out, gradients))
    (out, gradients), (their_out, their_gradients) = results
    assert_near(out, their_out)
    noise = 1e-6 * max(x.norm() for x in their_gradients)  # the gradient of a key's bias cancels to zero
    for (name, _), ours, theirs in zip(models[1].named_parameters(), gradients, their_gradients, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + noise, name


def compare_generation(models, inputs, **settings):
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, theirs = (model.generate(**inputs, max_new_tokens=4, pad_token_id=0, **settings) for model in models)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_near(torch.stack(ours.logits), torch.stack(theirs.logits))


def packed_batch(vocab_size=64):
    rows = [[*range(10), *range(1), *range(13)], [*range(3, 27)]]
    tokens = make_batch(vocab_size=vocab_size)["input_ids"]
    return {"input_ids": tokens, "position_ids": torch.tensor(rows, device=DEVICE), "use_cache": False}


def is_never_dense(calls):
    return calls and not any("mask" in call or "bias" in call for call in calls)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", [*DECODERS, "bert", "modernbert"])
def test_padding_and_windows_arrive_as_lengths_and_bounds(kind, padding, calls):
    batch = make_batch(padding)
    compare_passes(tiny(kind), batch, batch["attention_mask"].bool())
    assert is_never_dense(calls)
    assert all(("kv_starts" in call, "kv_lengths" in call) == (padding == "left", padding == "right") for call in calls)


@pytest.mark.parametrize("kind", DECODERS)
def test_position_ids_keep_packed_sequences_apart(kind, calls):
    batch = packed_batch()
    compare_passes(tiny(kind), batch)
    assert is_never_dense(calls)
    if kind != "gpt_oss":  # in transformers 5.17, its masks do not look at the positions, in eager attention either
        assert all(call["cu_seqlens_q"].tolist() == [0, 10, 11, 24, 48] for call in calls)


def test_offsets_from_a_flattening_collator_keep_sequences_apart():
    batch, offsets = packed_batch(), indices([0, 10, 11, 24, 48])
    flat = {name: batch[name].view(1, -1) for name in ("input_ids", "position_ids")}
    given = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 24, "max_length_k": 24}
    compare_passes(tiny("llama"), flat | given, their_inputs=flat | {"use_cache": False})
    with pytest.raises(UnsupportedError, match="padding"):
        tiny("llama")[0](**make_batch("left"), **given)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, padding, cache, calls):
    compare_generation(tiny(kind), make_batch(padding), cache_implementation=cache)
    assert is_never_dense(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_grows_past_the_window_and_after_right_padding(cache):
    short = {name: x[:, 4:8] for name, x in make_batch("left").items()}
    compare_generation(tiny("mistral"), short, cache_implementation=cache)
    compare_generation(tiny("llama"), make_batch("right"), cache_implementation=cache)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_prompt_continues_from_a_cache(padding):
    batch, logits = make_batch(padding), []
    for model in tiny("mistral"):
        cache = model(**{name: x[:, :4] for name, x in batch.items()}).past_key_values
        logits.append(model(batch["input_ids"][:, 4:], batch["attention_mask"], None, cache).logits)
    assert_near(*(x[batch["attention_mask"][:, 4:].bool()] for x in logits))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_holes_become_a_mask_with_one_entry_a_key(kind, calls):
    batch = make_batch("holes")
    compare_passes(tiny(kind), batch, batch["attention_mask"].bool())
    assert {call["mask"].shape for call in calls} == {(2, 1, 1, LENGTH)}


def test_a_row_that_is_all_padding_harms_no_other():
    batch = make_batch()
    batch["attention_mask"][0] = 0
    compare_passes(tiny("llama"), batch, 1)


@pytest.mark.parametrize("boolean", [False, True])
def test_a_dense_mask_replaces_causality_and_the_window(boolean):
    visible = (randn(2, 1, LENGTH, LENGTH) > 0) | torch.eye(LENGTH, dtype=torch.bool, device=DEVICE)
    theirs = make_batch() | {"attention_mask": torch.where(visible, 0, torch.finfo(torch.float32).min)}
    compare_passes(tiny("mistral"), theirs | {"attention_mask": visible} if boolean else theirs, their_inputs=theirs)


def test_a_pattern_without_options_becomes_a_dense_mask():
    chunks = masking_utils.chunked_causal_mask_function(2, torch.zeros(1, dtype=torch.long))
    assert masks.describe_mask(1, 3, 3, mask_function=chunks).int().tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]]
    prefix = masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, i, j: j < 2)
    assert masks.describe_mask(1, 3, 3, mask_function=prefix).int().tolist() == [[[[1, 1, 0], [1, 1, 0], [1, 1, 1]]]]


def test_cross_attention(calls):
    models, batch = tiny("bart", AutoModelForSeq2SeqLM, init_std=0.1, forced_eos_token_id=None), make_batch("right")
    compare_passes(models, batch | {"decoder_input_ids": batch["input_ids"][:, :19]})
    compare_generation(models, batch)
    assert is_never_dense(calls)


def test_a_learned_position_bias_gets_its_gradient():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=64, d_ff=32, num_layers=1, num_heads=2)
    theirs = AutoModel.from_config(config, attn_implementation="eager").to(DEVICE).eval()
    ours = AutoModel.from_config(copy.deepcopy(config), attn_implementation="flashgpt").to(DEVICE).eval()
    ours.load_state_dict(theirs.state_dict())
    batch = make_batch("right")
    compare_passes([ours, theirs], batch | {"decoder_input_ids": batch["input_ids"][:, :19]})


def test_a_model_that_builds_no_mask():
    compare_passes(tiny("vit"), {"pixel_values": randn(2, 3, 20, 20)})


def test_images_that_are_packed_in_a_row_stay_apart():
    models, images = tiny("pixtral"), {"pixel_values": randn(2, 3, 20, 20), "image_sizes": [(20, 20), (12, 16)]}
    try:
        compare_passes(models, images)
    except UnsupportedError as error:
        assert "upgrade transformers" in str(error)
        assert Version(transformers.__version__) < Version("5.27")


def test_attention_dropout_applies_only_in_training(calls):
    model = copy.deepcopy(tiny("llama", attention_dropout=0.25)[0]).double()
    for training in (False, True):
        model.train(training)(**make_batch())
    assert [call["dropout"] for call in calls] == [0, 0, 0.25, 0.25]


def test_bfloat16_is_as_close_to_float32_as_eager_attention_is():
    models, batch = tiny("llama"), make_batch("left")
    real = batch["attention_mask"].bool()
    exact = models[1](**batch).logits[real]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, theirs = ((model(**batch).logits[real] - exact).norm() for model in models)
    assert ours <= 2 * theirs


def test_a_loaded_model_switches_over_and_back(calls):
    model, batch = copy.deepcopy(tiny("gpt_oss")[1]), make_batch()
    logits = []
    for name in ("flashgpt", "eager"):
        model.set_attn_implementation(name)
        logits.append(model(**batch).logits)
        assert len(calls) == 2
    assert_near(*logits)


def test_a_compiled_model_takes_padding():
    torch.compiler.reset()
    (ours, theirs), batch = tiny("llama"), make_batch("left")
    compare_passes([torch.compile(ours, backend="eager"), theirs], batch, batch["attention_mask"].bool())


def test_decoding_with_a_static_cache_compiles_whole_and_once():
    torch.compiler.reset()
    ours, theirs = tiny("llama")
    model, graphs = copy.deepcopy(ours), []
    step = torch.compile(model.forward, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)

    @functools.wraps(model.forward)
    def forward(prefill=model.forward, **inputs):
        return (step if inputs["input_ids"].shape[1] == 1 else prefill)(**inputs)

    model.forward = forward
    compare_generation([model, theirs], make_batch("left"), cache_implementation="static")
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_padded_pass_waits_for_the_gpu_once():
    model, batch = tiny("llama")[0], make_batch("left")
    model(**batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    ours = [x for x in caught if "called a synchronizing" in str(x.message) and "transformers" not in x.filename]
    assert len(ours) == 1


def test_what_cannot_be_done_is_refused():
    model, batch = tiny("llama")[0], make_batch()
    with pytest.raises(UnsupportedError, match="output_attentions"):
        model(**batch, output_attentions=True)
    with pytest.raises(UnsupportedError, match="sparse attention"):
        model(**batch, indices=batch["input_ids"])
    with pytest.raises(UnsupportedError, match="BloomModel computes attention itself"):
        AutoModel.from_config(transformers.BloomConfig(vocab_size=8), attn_implementation="flashgpt")
    with pytest.raises(UnsupportedError, match="computes with its attention mask"):
        randn(1) + masks.describe_mask(2, 5, 5)
    with pytest.raises(ValueError, match=r"mask is for \(5, 5\)"):
        model(batch["input_ids"], masks.describe_mask(2, 5, 5))


def test_a_missing_or_old_transformers_names_the_install_command(monkeypatch, command, refused):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [requirement] = project["optional-dependencies"]["transformers"]
    monkeypatch.setattr(library.import_transformers(), "__version__", "4.57.0")
    with pytest.raises(ImportError, match=f"4.57.0: pip install '{requirement}'"):
        flashgpt.register_transformers()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=f"pip install '{requirement}'"):
        flashgpt.register_transformers()
    assert f"pip install '{requirement}'" in refused(command("sample", "run=owner/model"))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model(name, calls):
    models = [
        AutoModelForCausalLM.from_pretrained(name, attn_implementation=kind, dtype=torch.float32).to(DEVICE)
        for kind in ("flashgpt", "eager")
    ]
    for padding in ("left", "right"):
        batch = make_batch(padding, vocab_size=20_000)
        compare_passes(models, batch, batch["attention_mask"].bool())
    compare_passes(models, packed_batch(vocab_size=20_000))
    for cache in ("dynamic", "static"):
        compare_generation(models, make_batch("left", vocab_size=20_000), cache_implementation=cache)
    assert is_never_dense(calls)

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from flashgpt.kernels import passes
from flashgpt.model import GPT, AttentionConfig, Documents, GPTConfig, KVCache, Sampler, generate, layers

VOCAB = 50
LLAMA = {"positions": "rope", "norm": "rms", "activation": "swiglu", "kv_heads": 2}
FORMS = pytest.mark.parametrize(
    "form",
    [
        pytest.param({}, id="default"),
        pytest.param({"bias": True, "activation": "gelu", "tie_embeddings": False, "kv_heads": 1}, id="biases"),
        pytest.param(LLAMA, id="llama"),
        pytest.param({"positions": "none", "alibi": True, "window": 3, "softcap": 2.0, "sinks": True}, id="options"),
    ],
)


def build(backend="naive", **changes):
    torch.manual_seed(0)
    config = GPTConfig(**{"layers": 2, "heads": 4, "width": 32, "context": 16, **changes})
    return GPT(config, VOCAB, AttentionConfig(backend))


def sharpened(model):
    """Large weights, so that attention is far from uniform and a new token is not just the last one again."""
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return model.double().eval()


def logits_by_definition(model, tokens):
    """The same network on one sequence, a head at a time, sharing only its weights with the model."""
    weights, config = model.state_dict(), model.config
    dim, kv_heads = config.width // config.heads, config.kv_heads or config.heads
    position = torch.arange(len(tokens))
    distance = position[:, None] - position
    hidden_pairs = (distance < 0) | (distance >= (config.window or math.inf))

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        x = x - x.mean(1, keepdim=True) if config.norm == "layer" else x
        x = x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt()
        return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def rotate(x):
        if config.positions != "rope":
            return x
        angles = position[:, None] * 10_000 ** (-2 * torch.arange(dim // 2).double() / dim)
        turned = torch.complex(*x.chunk(2, 1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], 1)

    x = weights["token_embedding.weight"][tokens]
    if config.positions == "learned":
        x = x + weights["position_embedding.weight"][position]
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        parts = linear(norm(x, f"{block}.attention_norm"), f"{block}.attention.qkv").split(dim, dim=1)
        heads = []
        for head in range(config.heads):
            key = config.heads + head * kv_heads // config.heads
            scores = rotate(parts[head]) @ rotate(parts[key]).T / math.sqrt(dim)
            if config.softcap:
                scores = config.softcap * torch.tanh(scores / config.softcap)
            if config.alibi:
                scores = scores - distance * 4.0 ** -(head + 1)
            odds = scores.exp().masked_fill(hidden_pairs, 0)
            sink = weights[f"{block}.attention.sinks"][head].exp() if config.sinks else 0
            heads.append(odds / (odds.sum(1, keepdim=True) + sink) @ parts[key + kv_heads])
        x = x + linear(torch.cat(heads, dim=1), f"{block}.attention.out")
        up = linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up")
        gate, value = up.chunk(2, 1)
        activations = {"gelu_tanh": F.gelu(up, approximate="tanh"), "gelu": F.gelu(up), "swiglu": F.silu(gate) * value}
        x = x + linear(activations[config.activation], f"{block}.mlp.out")
    return linear(norm(x, "norm"), "token_embedding" if config.tie_embeddings else "head")


@FORMS
@pytest.mark.parametrize("backend", ["naive", "tiled"])
def test_logits_match_the_definition(backend, form):
    model, tokens = sharpened(build(backend, **form)), torch.randint(VOCAB, (2, 13))
    expected = torch.stack([logits_by_definition(model, row) for row in tokens])
    torch.testing.assert_close(model(tokens), expected, rtol=1e-9, atol=1e-9)


@FORMS
def test_packed_documents_give_the_logits_that_each_gives_alone(form):
    model, tokens = sharpened(build("tiled", **form)), torch.randint(VOCAB, (2, 8))
    lengths = [3, 1, 4, 8]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 8)
    packed = model(tokens, documents=Documents(torch.tensor([0, 3, 4, 8, 16], dtype=torch.int32), positions))
    alone = torch.cat([logits_by_definition(model, document) for document in tokens.flatten().split(lengths)])
    torch.testing.assert_close(packed.flatten(0, 1), alone, rtol=1e-9, atol=1e-9)


@FORMS
def test_a_cache_gives_the_logits_of_the_whole_sequence(form):
    model, tokens = sharpened(build("tiled", **form)), torch.randint(VOCAB, (2, 13))
    cache = KVCache(16, 2, tokens.device)
    with torch.no_grad():
        features = torch.cat([model.features(part, cache=cache) for part in tokens.split([5, 1, 1, 6], 1)], 1)
    torch.testing.assert_close(model.logits(features), model(tokens), rtol=1e-9, atol=1e-9)


def test_a_full_cache_refuses_more_and_stays_as_it_was():
    cache = KVCache(4, 1, torch.device("cpu"))
    assert cache.reserve(3).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="holds 3 of 4"):
        cache.reserve(2)
    assert cache.reserve(1).tolist() == [3]


@pytest.mark.parametrize("backend", ["naive", "tiled"])
def test_recomputing_keeps_less_and_gives_the_same_gradients_with_dropout(backend):
    def run(recompute):
        model, kept = build(backend, dropout=0.2, attention_dropout=0.2, **LLAMA), []
        model.recompute = recompute
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = model(*torch.randint(VOCAB, (2, 4, 16)))
        return sum(kept), torch.autograd.grad(loss, list(model.parameters()))

    (everything, expected), (inputs_only, gradients) = run(False), run(True)
    assert inputs_only < everything / 3
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def test_attention_dropout_acts_only_in_training():
    model, tokens = build(attention_dropout=0.5), torch.randint(VOCAB, (2, 16))
    assert not torch.equal(model(tokens), build()(tokens))
    assert torch.equal(model.eval()(tokens), build()(tokens))


def test_a_new_model_guesses_uniformly():
    tokens, targets = torch.randint(VOCAB, (2, 8, 16))
    assert build()(tokens, targets).item() / targets.numel() == pytest.approx(math.log(VOCAB), abs=0.05)


def test_the_loss_is_fp32_under_autocast():
    tokens = torch.randint(VOCAB, (2, 16))
    with torch.autocast("cpu", torch.bfloat16):
        assert build()(tokens, tokens).dtype == torch.float32


def test_attention_reads_one_projection_and_writes_one_gradient(monkeypatch):
    storages, backward = [], passes.backward

    def spy(backend, problem, *arguments, into):
        storages.extend({x.untyped_storage().data_ptr() for x in tensors} for tensors in (problem[:3], into))
        return backward(backend, problem, *arguments, into=into)

    def watch_gradient(module, inputs, output):
        output.register_hook(lambda gradient: storages.append({gradient.untyped_storage().data_ptr()}))

    monkeypatch.setattr(passes, "backward", spy)
    model = build("tiled", kv_heads=2, layers=1)
    model.blocks[0].attention.qkv.register_forward_hook(watch_gradient)
    model(*torch.randint(VOCAB, (2, 2, 16))).backward()
    read, written, received = storages
    assert len(read) == 1
    assert written == received


def test_flops_match_pytorchs_count_less_the_masked_half():
    model, tokens = build(width=128), torch.randint(VOCAB, (1, 16))
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens).backward()
    by_operator = counter.get_flop_counts()["Global"]
    expected = by_operator[torch.ops.aten.mm] + by_operator[torch.ops.aten.bmm] / 2
    assert model.flops_per_token(16) * 16 == pytest.approx(expected, rel=0.005)


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match="context of 16"):
        build()(torch.zeros(1, 17, dtype=torch.long))


@FORMS
@pytest.mark.parametrize("use_cache", [True, False])
def test_greedy_generation_takes_the_likeliest_token_of_the_last_window(form, use_cache):
    model, prompt = sharpened(build(**form)), list(range(10))
    tokens = prompt + list(generate(model, prompt, 10, Sampler(temperature=0), use_cache=use_cache))
    for end in range(10, 20):
        assert tokens[end] == model(torch.tensor([tokens[:end][-16:]]))[0, -1].argmax()


def test_generation_reads_each_token_once(monkeypatch):
    queries = []
    monkeypatch.setattr(layers, "attention", lambda q, k, v, **_: queries.append(q.shape[2]) or q)
    list(generate(build(layers=1), [1, 2, 3], 4, Sampler()))
    assert queries == [3, 1, 1, 1]


def test_sampling_follows_its_seed():
    model = build()
    first, again, other = (list(generate(model, [1], 20, Sampler(), seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 3}, [2, 4, 0, 3]),
        ({"top_k": 99}, [2, 4, 1, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"vocab_size": 3}, [2, 4, 1]),
    ],
)
def test_the_samplers_probabilities(options, odds):
    probabilities = Sampler(**options).probabilities(torch.tensor([2.0, 4.0, 1.0, 3.0]).log())
    assert probabilities.tolist() == pytest.approx([odd / sum(odds) for odd in odds])

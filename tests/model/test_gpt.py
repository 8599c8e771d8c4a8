import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from flashgpt.model import GPT, AttentionConfig, GPTConfig, generate, layers

VOCAB = 50


def build(backend="naive", **changes):
    torch.manual_seed(0)
    config = GPTConfig(**{"layers": 2, "heads": 4, "width": 32, "context": 16, **changes})
    return GPT(config, VOCAB, AttentionConfig(backend))


def logits_by_definition(model, tokens):
    """The same network on one sequence, a head at a time, sharing only its weights with the model."""
    weights, config = model.state_dict(), model.config
    dim, kv_heads = config.width // config.heads, config.kv_heads or config.heads
    future = torch.ones(len(tokens), len(tokens), dtype=torch.bool).triu(1)

    def norm(x, name):
        return F.layer_norm(x, [config.width], weights[f"{name}.weight"])

    x = weights["token_embedding.weight"][tokens] + weights["position_embedding.weight"][: len(tokens)]
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        parts = (norm(x, f"{block}.attention_norm") @ weights[f"{block}.attention.qkv.weight"].T).split(dim, dim=1)
        heads = []
        for head in range(config.heads):
            key = config.heads + head * kv_heads // config.heads
            scores = (parts[head] @ parts[key].T / math.sqrt(dim)).masked_fill(future, -math.inf)
            heads.append(scores.softmax(dim=1) @ parts[key + kv_heads])
        x = x + torch.cat(heads, dim=1) @ weights[f"{block}.attention.out.weight"].T
        hidden = F.gelu(norm(x, f"{block}.mlp_norm") @ weights[f"{block}.mlp.up.weight"].T, approximate="tanh")
        x = x + hidden @ weights[f"{block}.mlp.out.weight"].T
    return norm(x, "norm") @ weights["token_embedding.weight"].T


@pytest.mark.parametrize("kv_heads", [None, 2, 1])
@pytest.mark.parametrize("backend", ["naive", "tiled", "sdpa"])
def test_logits_match_the_definition(backend, kv_heads):
    model = build(backend, kv_heads=kv_heads).double()
    for weight in model.parameters():  # large weights, so that attention is far from uniform
        torch.nn.init.normal_(weight, std=0.4)
    tokens = torch.randint(VOCAB, (2, 13))
    expected = torch.stack([logits_by_definition(model, row) for row in tokens])
    torch.testing.assert_close(model(tokens), expected, rtol=1e-9, atol=1e-9)


def test_a_new_model_guesses_uniformly():
    tokens, targets = torch.randint(VOCAB, (2, 8, 16))
    assert build().loss(tokens, targets).item() == pytest.approx(math.log(VOCAB), abs=0.05)


def test_the_loss_is_fp32_under_autocast():
    tokens = torch.randint(VOCAB, (2, 16))
    with torch.autocast("cpu", torch.bfloat16):
        assert build().loss(tokens, tokens).dtype == torch.float32


def test_attention_receives_views_of_one_projection(monkeypatch):
    storages = []

    def spy(q, k, v, **options):
        storages.append({x.untyped_storage().data_ptr() for x in (q, k, v)})
        return q

    monkeypatch.setattr(layers, "attention", spy)
    build(kv_heads=2)(torch.randint(VOCAB, (2, 16)))
    assert [len(found) for found in storages] == [1, 1]


def test_flops_match_pytorchs_count_less_the_masked_half():
    model, tokens = build(width=128), torch.randint(VOCAB, (1, 16))
    with FlopCounterMode(display=False) as counter:
        model.loss(tokens, tokens).backward()
    by_operator = counter.get_flop_counts()["Global"]
    expected = by_operator[torch.ops.aten.mm] + by_operator[torch.ops.aten.bmm] / 2
    assert model.flops_per_token() * 16 == pytest.approx(expected, rel=0.005)


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match="context of 16"):
        build()(torch.zeros(1, 17, dtype=torch.long))


def test_greedy_generation_takes_the_likeliest_token_of_the_last_window():
    model, prompt = build(), list(range(10))
    for weight in model.parameters():  # a new model would only repeat the last token
        torch.nn.init.normal_(weight)
    tokens = prompt + list(generate(model, prompt, 10, temperature=0, seed=0))
    for end in range(10, 20):
        assert tokens[end] == model(torch.tensor([tokens[:end][-16:]]))[0, -1].argmax()


def test_sampling_follows_its_seed():
    model = build()
    first, again, other = (list(generate(model, [1], 20, temperature=1, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other

"""`GPTConfig` to and from the configs of GPT-2, Llama and Mistral, which is Llama with a window."""

from typing import Any

from flashgpt.errors import UserError
from flashgpt.huggingface.library import quiet_transformers
from flashgpt.model import GPTConfig

# Our keys, and theirs for the same thing.
SHARED_KEYS = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "context": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
}
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}


def config_from_transformers(theirs: Any) -> GPTConfig:
    """Dropout is left off: it belongs to a training recipe."""
    _require(theirs, model_type=("gpt2", "llama", "mistral"))
    shared = {ours: getattr(theirs, name) for ours, name in SHARED_KEYS.items()}
    shared["min_vocab_size"] = theirs.vocab_size
    if theirs.model_type == "gpt2":
        _require(
            theirs,
            activation_function=tuple(ACTIVATIONS),
            scale_attn_weights=(True,),
            scale_attn_by_inverse_layer_idx=(False,),
        )
        return GPTConfig(
            **shared,
            mlp_width=theirs.n_inner,
            norm_eps=theirs.layer_norm_epsilon,
            activation=ACTIVATIONS[theirs.activation_function],
            bias=True,
        )

    bias, rope = getattr(theirs, "attention_bias", False), theirs.rope_parameters
    _require(
        theirs,
        hidden_act=("silu",),
        head_dim=(theirs.hidden_size // theirs.num_attention_heads,),
        mlp_bias=(bias,),
        rope_parameters=({"rope_type": "default", "rope_theta": rope["rope_theta"]},),
    )
    return GPTConfig(
        **shared,
        kv_heads=theirs.num_key_value_heads,
        mlp_width=theirs.intermediate_size,
        positions="rope",
        rope_theta=float(rope["rope_theta"]),
        norm="rms",
        norm_eps=theirs.rms_norm_eps,
        activation="swiglu",
        bias=bias,
        window=theirs.sliding_window if theirs.model_type == "mistral" else None,
    )


def config_for_transformers(ours: GPTConfig, **more: Any) -> Any:
    """Raises, naming every option that the nearest class cannot express."""
    transformers = quiet_transformers()
    shared = {name: getattr(ours, key) for key, name in SHARED_KEYS.items()} | more
    window = ours.window if ours.window and ours.window < ours.context else None
    extras = {"alibi": ours.alibi, "softcap": ours.softcap, "sinks": ours.sinks, "positions": ours.positions == "none"}
    if ours.positions != "rope":
        grouped = ours.kv_heads not in (None, ours.heads)
        llama_parts = {"norm": ours.norm == "rms", "activation": ours.activation == "swiglu"}
        _refuse(ours, "GPT-2", **extras, **llama_parts, kv_heads=grouped, window=window)
        return transformers.GPT2Config(
            **shared,
            n_inner=ours.hidden_width,
            layer_norm_epsilon=ours.norm_eps,
            activation_function=next(name for name, kind in ACTIVATIONS.items() if kind == ours.activation),
            embd_pdrop=ours.dropout,
            resid_pdrop=ours.dropout,
            attn_pdrop=ours.attention_dropout,
        )

    gpt2_parts = {"norm": ours.norm != "rms", "activation": ours.activation != "swiglu"}
    _refuse(ours, "Mistral" if window else "Llama", **extras, **gpt2_parts, bias=window and ours.bias)
    shared |= {
        "num_key_value_heads": ours.kv_heads or ours.heads,
        "intermediate_size": ours.hidden_width,
        "rope_parameters": {"rope_type": "default", "rope_theta": ours.rope_theta},
        "rms_norm_eps": ours.norm_eps,
        "attention_dropout": ours.attention_dropout,
    }
    if window:
        return transformers.MistralConfig(**shared, sliding_window=window)
    return transformers.LlamaConfig(**shared, attention_bias=ours.bias, mlp_bias=ours.bias)


def _require(theirs: Any, **choices: tuple[Any, ...]) -> None:
    for name, allowed in choices.items():
        if (value := getattr(theirs, name, allowed[0])) not in allowed:
            expected = " or ".join(map(str, allowed))
            raise UserError(f"'{theirs.name_or_path}' has {name}={value}, and flashgpt can only express {expected}")


def _refuse(ours: GPTConfig, form: str, **is_beyond_it: Any) -> None:
    if options := [f"model.{key}={getattr(ours, key)}" for key, beyond in is_beyond_it.items() if beyond]:
        raise UserError(f"cannot export: the {form} class of transformers cannot express {', '.join(options)}")

"""Hugging Face's tokenizers as ours, and ours as theirs."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from flashgpt.data.tokenizers import CharacterTokenizer, HuggingFaceTokenizer, Tokenizer
from flashgpt.errors import UserError
from flashgpt.huggingface.hub import is_hub_name, load
from flashgpt.huggingface.library import quiet_transformers

END_OF_TEXT = "<|endoftext|>"
SEPARATOR_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def load_tokenizer(name: str) -> HuggingFaceTokenizer:
    """`name` is a tokenizer.json, a folder that `transformers` has saved, or a name on the hub."""
    path = Path(name).expanduser()
    if path.is_file():
        try:
            backend, settings = tokenizers.Tokenizer.from_file(str(path)), {}
        except Exception as error:  # the library raises no narrower class
            raise UserError(f"'{name}' is not a Hugging Face tokenizer.json: {error}") from error
    elif path.is_dir() or is_hub_name(name):
        loaded = load("AutoTokenizer", name)
        if not loaded.is_fast or len(loaded) <= len(loaded.all_special_ids):
            raise UserError(f"'{name}' has no tokenizer.json, and nothing that `transformers` can make one from")
        backend, settings = loaded.backend_tokenizer, dict(loaded.special_tokens_map)
        if loaded.chat_template:
            settings["chat_template"] = loaded.chat_template
    else:
        raise UserError(f"data.tokenizer must be bytes, characters, a path, or OWNER/MODEL on the hub, not '{name}'")

    if "eos_token" not in settings:
        known = (token for token in SEPARATOR_NAMES if backend.token_to_id(token) is not None)
        settings["eos_token"] = next(known, END_OF_TEXT)
        backend.add_special_tokens([settings["eos_token"]])
    return HuggingFaceTokenizer(backend.to_str(), settings)


def tokenizer_for_transformers(tokenizer: Tokenizer, context: int) -> Any:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend, settings = tokenizer.backend, tokenizer.settings
    else:  # byte-pair encoding with no pairs
        symbols = tokenizer.alphabet if isinstance(tokenizer, CharacterTokenizer) else _byte_symbols()[:-1]
        vocabulary = {symbol: token for token, symbol in enumerate([*symbols, END_OF_TEXT])}
        backend, settings = tokenizers.Tokenizer(models.BPE(vocabulary, [])), {"eos_token": END_OF_TEXT}
        if isinstance(tokenizer, CharacterTokenizer):
            backend.decoder = decoders.Fuse()
        else:
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            backend.decoder = decoders.ByteLevel()
    return quiet_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=context,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **settings,
    )


def _byte_symbols() -> str:
    """How `ByteLevel` spells each byte: as itself if that is visible, or else with the next character after 255."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return "".join(chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256))

"""A trained model, whether it comes from one of our runs or from Hugging Face."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from flashgpt.checkpoint import Checkpoint
from flashgpt.data.tokenizers import CharacterTokenizer, Tokenizer
from flashgpt.errors import UserError
from flashgpt.huggingface.configs import config_from_transformers
from flashgpt.huggingface.hub import is_hub_name, load
from flashgpt.huggingface.tokenizer import load_tokenizer
from flashgpt.huggingface.weights import load_weights
from flashgpt.model import GPT, AttentionConfig, GPTConfig


@dataclass(frozen=True)
class Trained:
    model_config: GPTConfig
    tokenizer: Tokenizer
    weights: Callable[[], dict[str, Tensor]]  # on the CPU, read when they are needed
    checkpoint: Checkpoint | None = None  # if it is one of ours

    @property
    def opening(self) -> list[int]:
        """What stands in for a prompt. A model that was trained on one document has hardly seen the separator."""
        tokenizer = self.tokenizer
        has_line_breaks = not isinstance(tokenizer, CharacterTokenizer) or "\n" in tokenizer.alphabet
        if self.checkpoint and self.checkpoint.corpus.documents == 1 and has_line_breaks:
            return tokenizer.encode("\n").tolist() or [tokenizer.separator]
        return [tokenizer.separator]

    def build(self, attention: AttentionConfig, device: torch.device) -> GPT:
        with device:
            model = GPT(self.model_config, self.tokenizer.vocab_size, attention)
        self.load_into(model)
        return model.eval()

    def load_into(self, model: GPT) -> None:
        weights = self.weights()
        if (positions := weights.get("position_embedding.weight")) is not None:
            weights["position_embedding.weight"] = positions[: model.config.context]
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"the weights do not fit their config and tokenizer: {error}") from error


def open_trained(name: str, which: str = "last") -> Trained:
    """`name` is a run, a checkpoint, a Hugging Face model's folder, or such a model's name on the hub."""
    if not name:
        raise UserError("name the model: a run's folder, as in run=outputs/NAME, or a Hugging Face model")
    path = Path(name).expanduser()
    if is_hub_name(name) or (path / "config.json").is_file():
        config = config_from_transformers(load("AutoConfig", name))
        return Trained(config, load_tokenizer(name), lambda: load_weights(name, config))
    if not path.is_dir():
        raise UserError(f"'{name}' is not a folder, nor a name on the hub such as openai-community/gpt2")
    checkpoint = Checkpoint.find(name, which)
    return Trained(checkpoint.config.model, checkpoint.tokenizer, checkpoint.weights, checkpoint)

"""`flashgpt sample`: text from a trained model, shown as it is made."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from flashgpt.config.inference import SampleConfig
from flashgpt.config.schema import SamplingConfig
from flashgpt.data.documents import NOT_TEXT, read_text
from flashgpt.data.tokenizers import Tokenizer
from flashgpt.errors import UserError
from flashgpt.hardware import Hardware
from flashgpt.model import AttentionConfig, Sampler, generate
from flashgpt.terminal import printable
from flashgpt.trained import Trained, open_trained


def sample(config: SampleConfig) -> None:
    if config.prompt_file:
        config = replace(config, prompt="".join(read_text(Path(config.prompt_file).expanduser())), prompt_file=None)
    trained = open_trained(config.run, config.checkpoint)
    hardware = Hardware.select(config.device, config.precision)
    for text in continue_prompt(trained, config, config.attention, hardware, config.seed, config.cache):
        print(printable(text), end="", flush=True)
    print()


def continue_prompt(
    trained: Trained,
    options: SamplingConfig,
    attention: AttentionConfig,
    hardware: Hardware,
    seed: int,
    use_cache: bool = True,
) -> Iterator[str]:
    """The prompt, and then what the model adds, up to the end of the document."""
    tokenizer = trained.tokenizer
    prompt = encode_prompt(options.prompt, tokenizer) or trained.opening
    model = trained.build(attention, hardware.device)
    sampler = Sampler(options.temperature, options.top_k, options.top_p, tokenizer.vocab_size)
    tokens = generate(model, prompt, options.tokens, sampler, seed=seed, use_cache=use_cache)
    yield options.prompt
    with hardware.autocast():
        yield from tokenizer.decode(takewhile(lambda token: token != tokenizer.separator, tokens), after=prompt)


def encode_prompt(prompt: str, tokenizer: Tokenizer) -> list[int]:
    if NOT_TEXT.search(prompt):
        raise UserError("the prompt is not UTF-8 text")
    return tokenizer.encode(prompt).tolist() if prompt else []

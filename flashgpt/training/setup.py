"""From a config to a trainer that is ready for its next step. Bad input is found here, before anything is written."""

from dataclasses import asdict

from flashgpt.checkpoint import Checkpoint
from flashgpt.config.schema import TrainConfig
from flashgpt.config.values import differences
from flashgpt.data.corpus import CorpusSummary, load_corpus
from flashgpt.errors import UserError
from flashgpt.inference.sample import encode_prompt
from flashgpt.trained import open_trained
from flashgpt.training.state import load_state
from flashgpt.training.trainer import Trainer
from flashgpt.training.world import World


def prepare(config: TrainConfig, world: World) -> tuple[Trainer, Checkpoint | None]:
    """The trainer, and the checkpoint that it continues, if any."""
    resumed = Checkpoint.find(config.resume) if config.resume is not None else None
    initial = open_trained(config.init_from) if config.init_from is not None and not resumed else None
    origin = resumed or initial
    corpus = load_corpus(config.data, config.context, origin.tokenizer if origin else None)
    if resumed:
        _check_same_corpus(resumed.corpus, corpus.summary)
    encode_prompt(config.sample.prompt, corpus.tokenizer)  # a fault in it should not wait for the end

    try:
        trainer = Trainer(config, corpus, world, initial=initial)
    except ValueError as error:
        raise UserError(f"attention={config.attention.backend} cannot run this model: {error}") from error
    if resumed:
        load_state(trainer, resumed)
    return trainer, resumed


def _check_same_corpus(before: CorpusSummary, now: CorpusSummary) -> None:
    changed = differences(asdict(before), asdict(now))
    if phrases := [phrase for key, phrase in changed.items() if key not in ("source", "copies")]:
        raise UserError(
            f"cannot resume on another corpus (init_from=RUN starts a new run on it): in '{now.source}', "
            + "; ".join(phrases)
        )

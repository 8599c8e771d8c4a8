"""`flashgpt export`: a run as a folder that `transformers` loads."""

from pathlib import Path

from safetensors import SafetensorError

from flashgpt.atomic import atomic_folder
from flashgpt.config.inference import ExportConfig
from flashgpt.errors import UserError
from flashgpt.huggingface.configs import config_for_transformers
from flashgpt.huggingface.library import quiet_transformers
from flashgpt.huggingface.tokenizer import tokenizer_for_transformers
from flashgpt.huggingface.weights import copy_weights
from flashgpt.outputs import named_folder
from flashgpt.terminal import make_console
from flashgpt.trained import Trained, open_trained


def export(config: ExportConfig) -> None:
    trained = open_trained(config.run, config.checkpoint)
    folder = _destination(config, trained)
    weights = trained.weights()
    tokenizer = tokenizer_for_transformers(trained.tokenizer, trained.model_config.context)
    model_config = config_for_transformers(
        trained.model_config,
        vocab_size=len(weights["token_embedding.weight"]),
        bos_token_id=tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = quiet_transformers().AutoModelForCausalLM.from_config(model_config)
    copy_weights(weights, trained.model_config, model)
    if (opening := trained.opening[-1]) != trained.tokenizer.separator:
        model.generation_config.bos_token_id = opening  # where `generate` begins if it has no prompt
    try:
        with atomic_folder(folder.resolve()) as partial:
            model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)
    except SafetensorError as error:
        raise UserError(f"cannot write '{folder}': {error}") from error
    make_console().print(f"Wrote {folder}, a {type(model).__name__}")


def _destination(config: ExportConfig, trained: Trained) -> Path:
    if config.out_dir is not None:
        folder = named_folder(config.out_dir)
    elif trained.checkpoint and trained.checkpoint.run_folder:
        folder = trained.checkpoint.run_folder / "huggingface"
    else:
        raise UserError("name the folder to write: out_dir=DIR")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"'{folder}' is not an empty folder, and an export never overwrites: choose another out_dir")
    return folder

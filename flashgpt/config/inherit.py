"""What a run takes over from the checkpoint that it resumes, or from the weights that it starts with.

Both functions get the values that the command line would give a new run, and the keys that it asked for itself.
"""

from dataclasses import asdict

from flashgpt.checkpoint import Checkpoint
from flashgpt.config.values import Values, differences, flatten
from flashgpt.errors import UserError
from flashgpt.trained import open_trained

# These belong to one launch, not to the run.
NOT_INHERITED = {"out_dir", "resume", "train.stop_at", "profile"}
# Trained weights keep their meaning when these change.
FREE_MODEL_KEYS = {f"model.{name}" for name in ("context", "dropout", "attention_dropout", "window", "rope_theta")}


def from_checkpoint(values: Values, asked: set[str]) -> Values:
    saved = flatten(asdict(Checkpoint.find(values["resume"]).config))
    merged = saved | {key: values[key] for key in asked | NOT_INHERITED}
    fixed = {key: value for key, value in saved.items() if key.startswith("model.") or key == "data.tokenizer"}
    if changed := differences(fixed, merged):
        raise UserError(f"cannot resume with another model: {'; '.join(changed.values())}")
    if (saved["optimizer.muon_lr"] is None) != (merged["optimizer.muon_lr"] is None):
        raise UserError("cannot resume with another optimizer: init_from=RUN starts a new run from the same weights")
    return merged


def from_weights(values: Values, asked: set[str]) -> Values:
    source = values["init_from"]
    trained = open_trained(source)
    theirs = flatten(asdict(trained.model_config), "model.")
    merged = values | {key: value for key, value in theirs.items() if key not in asked}
    if changed := [phrase for key, phrase in differences(theirs, merged).items() if key not in FREE_MODEL_KEYS]:
        raise UserError(f"the weights of '{source}' do not fit another model: {'; '.join(changed)}")
    if merged["model.positions"] == "learned" and merged["model.context"] > theirs["model.context"]:
        raise UserError(f"model.context must be at most {theirs['model.context']}: '{source}' has no more positions")
    if "data.tokenizer" in asked and values["data.tokenizer"] not in (None, source, trained.tokenizer.kind):
        raise UserError(f"'{source}' comes with its own tokenizer: leave data.tokenizer out")
    if values["train.context"] is None:  # the presets' batch sizes are made for the presets' contexts
        merged["train.context"] = min(values["model.context"], merged["model.context"])
    return merged

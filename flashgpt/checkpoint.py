"""The checkpoint format, which docs/checkpoints.md specifies. Every version that was ever written stays readable."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from flashgpt.atomic import atomic_folder
from flashgpt.config.schema import TrainConfig
from flashgpt.config.values import build, flatten, keys_of
from flashgpt.data.corpus import CorpusSummary
from flashgpt.data.tokenizers import Tokenizer
from flashgpt.errors import UserError
from flashgpt.metrics import best_step, validation_losses
from flashgpt.outputs import CHECKPOINTS_FOLDER, METRICS_FILE, to_json

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
FOLDER_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int  # updates so far
    config: TrainConfig
    corpus: CorpusSummary
    tokenizer: Tokenizer
    metrics: dict[str, Any]  # the step's line of metrics.jsonl, which a kill may keep from being written there
    loss_scaler: dict[str, Any]  # empty unless the run is in fp16

    @classmethod
    def find(cls, name: str, which: str = "last") -> Self:
        """The checkpoint folder `name`, or the "last" or "best" checkpoint of the run `name`."""
        folder = Path(name).expanduser()
        if not name or not folder.is_dir():
            raise UserError(f"'{name}' is not a folder")
        if (folder / MANIFEST_FILE).is_file():
            return cls.read(folder)
        if not (saved := saved_steps(folder)):
            raise UserError(f"'{name}' holds no checkpoint: name a run that has saved one")
        if which == "last":
            return cls.read(saved[max(saved)])
        if (best := best_step(saved, validation_losses(folder))) is None:
            raise UserError(f"no checkpoint of '{name}' is the best: {METRICS_FILE} has no val_loss for any")
        return cls.read(saved[best])

    @classmethod
    def read(cls, folder: Path) -> Self:
        with _reading(folder):
            manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
            if _is_newer(manifest):
                raise UserError(f"'{folder}' was written by a newer flashgpt: upgrade to read it")
            return cls(
                folder,
                manifest["step"],
                build(TrainConfig, flatten(manifest["config"])),
                CorpusSummary(**manifest["corpus"]),
                Tokenizer.from_dict(json.loads((folder / TOKENIZER_FILE).read_bytes())),
                manifest["metrics"],
                manifest["loss_scaler"],
            )

    def write(self, weights: dict[str, Tensor], optimizer: dict[str, Tensor]) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "config": asdict(self.config),
            "corpus": asdict(self.corpus),
            "metrics": self.metrics,
            "loss_scaler": self.loss_scaler,
        }
        try:
            with atomic_folder(self.folder) as partial:
                save_file(weights, partial / WEIGHTS_FILE)
                save_file(optimizer, partial / OPTIMIZER_FILE)
                (partial / TOKENIZER_FILE).write_text(to_json(self.tokenizer.to_dict()), encoding="utf-8")
                (partial / MANIFEST_FILE).write_text(to_json(manifest, indent=2), encoding="utf-8")
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot save '{self.folder}', and earlier checkpoints are untouched: {error}") from error

    @property
    def run_folder(self) -> Path | None:
        """None for a checkpoint that has been taken out of its run."""
        for folder in (self.folder, self.folder.resolve()):  # it may be named as ".", or through a link
            if folder.parent.name == CHECKPOINTS_FOLDER:
                return folder.parent.parent
        return None

    def weights(self) -> dict[str, Tensor]:
        with _reading(self.folder):
            return load_file(self.folder / WEIGHTS_FILE)

    def check_tensors(self, file_name: str, expected: Mapping[str, Tensor]) -> None:
        """Raises unless the file is whole, and has the names and shapes of `expected`."""
        with _reading(self.folder), safe_open(self.folder / file_name, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 - no dict
            expected_shapes = {name: tuple(tensor.shape) for name, tensor in expected.items()}
            if unlike := shapes.items() ^ expected_shapes.items():
                name, _ = min(unlike)
                raise ValueError(f"{name} in {file_name} does not fit the config")


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS_FOLDER / f"step-{step:06d}"


def saved_steps(run: Path) -> dict[int, Path]:
    folders = (run / CHECKPOINTS_FOLDER).glob("step-*")
    return {int(match[1]): folder for folder in folders if (match := FOLDER_NAME.fullmatch(folder.name))}


def _is_newer(manifest: dict[str, Any]) -> bool:
    """Config keys are added without a new format version."""
    known = set(keys_of(TrainConfig))
    return manifest["format_version"] > FORMAT_VERSION or not known.issuperset(flatten(manifest["config"]))


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(f"the checkpoint '{folder}' is damaged, so name an earlier one: {error!r}") from error

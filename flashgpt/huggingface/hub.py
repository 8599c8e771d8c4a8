"""Loading through `transformers`, from a folder or from the hub."""

import re
from pathlib import Path
from typing import Any

from flashgpt.errors import UserError, first_line
from flashgpt.huggingface.library import quiet_transformers
from flashgpt.outputs import DEFAULT_ROOT

HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+", re.ASCII)


def is_hub_name(name: str) -> bool:
    """Whether `name` is OWNER/MODEL, and not a path. A mistyped run's name must not be sent to the hub."""
    match = HUB_NAME.fullmatch(name)
    return match is not None and match[1] != DEFAULT_ROOT.name and not Path(match[1]).exists()


def load(auto_class: str, name: str, **options: Any) -> Any:
    """Code that comes with a model is never run."""
    source = name if is_hub_name(name) else Path(name).expanduser()
    transformers = quiet_transformers()
    try:
        return getattr(transformers, auto_class).from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:  # the hub, its HTTP client and every file's parser have classes of their own
        raise UserError(f"cannot load '{name}': {first_line(error)}") from error

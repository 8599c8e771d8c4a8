"""The way to `transformers`, which is an optional extra and takes seconds to import."""

import importlib.util
from types import ModuleType

from flashgpt.errors import UserError

REQUIREMENT = "transformers>=5.17,<6"  # as in pyproject.toml


class MissingExtraError(UserError, ImportError):
    """One line from a command, and what a program that probes for an optional package expects."""


def import_transformers() -> ModuleType:
    if importlib.util.find_spec("transformers") is None:
        raise MissingExtraError(f"this needs transformers, an optional extra: pip install '{REQUIREMENT}'")
    import transformers
    from packaging.requirements import Requirement  # comes with transformers

    if not Requirement(REQUIREMENT).specifier.contains(transformers.__version__, prereleases=True):
        raise MissingExtraError(f"transformers is at {transformers.__version__}: pip install '{REQUIREMENT}'")
    return transformers


def quiet_transformers() -> ModuleType:
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers

"""Fast attention that you can read and trust, and a small GPT trainer around it."""

from pathlib import Path

# In a checkout, kernels/, model/ and conf/ stand beside this folder; installed, they are inside it.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

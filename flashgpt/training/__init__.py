"""`flashgpt train`. Start reading at `trainer.py` (one step) and `loop.py` (all of them)."""

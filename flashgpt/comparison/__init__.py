"""`flashgpt compare`: `parity`, `curves` and `scaling` measure; `report` judges; the rest present."""

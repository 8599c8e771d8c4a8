"""Hydra's config groups. The keys and their types are in `flashgpt.config.schema`."""

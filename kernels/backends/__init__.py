"""The backends that are written in PyTorch. Start with `naive`, which is the definition."""

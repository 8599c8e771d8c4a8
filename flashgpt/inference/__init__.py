"""Using a trained model: `flashgpt sample` and `flashgpt eval`."""

"""Hugging Face's `transformers`: our attention in its models, and its weights, configs and tokenizers in and out."""

"""To and from Hugging Face's formats. `transformers` takes seconds to import, so that waits until it is used."""

"""The config of `flashgpt bench`, apart from the trainer's groups so that `device` is a plain key here."""

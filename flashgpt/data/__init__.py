"""From files of text to batches of tokens.

`files` finds them and `documents` reads them. `text` joins the documents into one clean stream, `tokens` turns that
into arrays on disk, and both are cached. `corpus` joins these steps, and `batches` cuts windows from the result.
"""

"""Other ways to call the one attention operator."""

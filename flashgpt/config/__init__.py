"""The keys of every command, and how a command line becomes their values."""

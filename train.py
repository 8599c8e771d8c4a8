"""`python train.py ARGS` is `flashgpt train ARGS`."""

import sys

from flashgpt.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

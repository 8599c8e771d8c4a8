# The *.py files of the running Python's standard library: real text that every machine has.
path: null

"""A recipe is a list of stages. Each `--method` is a file with a function `stages`."""

METHODS = ("auto", "aciq", "nearest")

"""The arithmetic: tensors in, tensors out. docs/methods.md derives it."""

"""Run a written file on integer kernels of our own. See docs/engine.md."""

"""The parts of `evolve`."""

"""The quantized model in torch, differentiable, run whole or in pieces."""

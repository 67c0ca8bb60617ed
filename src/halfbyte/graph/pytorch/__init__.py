"""Run a PyTorch module as it is, and export it to ONNX."""

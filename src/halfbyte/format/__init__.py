"""A quantized network as records, and its ONNX form, both ways. See docs/format.md."""

"""Read, edit and run ONNX models. Nothing here knows of quantization."""

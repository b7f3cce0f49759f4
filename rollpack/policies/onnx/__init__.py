"""ONNX models as policies."""

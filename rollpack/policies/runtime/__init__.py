"""Runs networks: as a graph of operators on ONNX Runtime or torch, or as a torch model."""

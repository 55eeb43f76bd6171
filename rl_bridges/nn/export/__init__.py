"""Turns a bridge and a network into one ONNX model."""

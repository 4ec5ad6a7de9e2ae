"""Exports for TF Serving, ONNX Runtime and LiteRT, and a server of its own."""

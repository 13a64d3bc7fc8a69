"""Reads an ONNX file into the graph."""

from certgsvd.frontends.onnx.load import load_onnx

__all__ = ["load_onnx"]

"""Serialisation: safetensors files, ONNX export and pickles. Each dependency is imported on first use."""

from .checkpoint import load, load_model, save
from .onnx import export_onnx

__all__ = ["export_onnx", "load", "load_model", "save"]

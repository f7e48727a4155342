"""A fitted classifier in one safetensors file, which holds neither the model nor a pickle."""

from torchsets.storage._predictor import load, save

__all__ = ["load", "save"]

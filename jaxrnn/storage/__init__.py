"""Saving a pytree as one safetensors file. docs/saving.md defines the format."""

from jaxrnn.storage.files import load, save

__all__ = ["load", "save"]

"""How data comes in: files and tables, photos, named models, and running a model."""

from torchsets.data._outputs import Outputs

__all__ = ["Outputs"]

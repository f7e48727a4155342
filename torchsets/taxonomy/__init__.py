"""The tree that groups the classes."""

from torchsets.taxonomy._taxonomy import Taxonomy

__all__ = ["Taxonomy"]

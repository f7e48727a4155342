"""A trained model with a rule, a head and a selector after it."""

from torchsets.classifier._classifier import SetClassifier

__all__ = ["SetClassifier"]

"""Scores for `Conformal`. Each is a critical cost: a class is in the set when its score ≥ the threshold."""

from torchsets.scores._costs import LAC, Ancestor, Composite, Prevalence
from torchsets.scores._ranked import APS, RAPS, SAPS
from torchsets.scores._score import Score

__all__ = ["APS", "LAC", "RAPS", "SAPS", "Ancestor", "Composite", "Prevalence", "Score"]

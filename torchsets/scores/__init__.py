"""Scores for `Conformal`. Each is a critical cost: a class is in the set when its score ≥ the threshold."""

from torchsets.scores._score import APS, LAC, RAPS, SAPS, Ancestor, Composite, Prevalence, Score

__all__ = ["APS", "LAC", "RAPS", "SAPS", "Ancestor", "Composite", "Prevalence", "Score"]

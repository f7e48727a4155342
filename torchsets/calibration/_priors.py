"""The mix of classes among rows that have no labels."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64

_STEPS, _TOLERANCE, _GRID = 100, 1e-3, 101
_EVIDENCE = 4
"""A weight of the old mix is ruled out if its log-likelihood is so far below the best."""


@torch.no_grad()
def estimate_priors(probs: Any, model_priors: Any = None) -> Tensor:
    """The frequencies π [N] of the classes among unlabelled rows, from their probabilities [n, N].

    That is an estimate, and no guarantee. It needs calibrated probabilities, independent rows, and classes
    that look as they did. It repeats: weigh each row by π/`model_priors`, renormalise, and set π to λ·old +
    (1 − λ)·the mean row. Each row is weighed by the π of the other rows, and λ is the largest weight that
    predicts them nearly as well as the best. So π leaves the old mix only as far as the rows show, and no
    class gets 0. An uneven old mix is first flattened as far as the rows allow, since its rare classes are
    the ones that a set misses most.

    Args:
        model_priors: [N], the frequencies that the probabilities assume, such as those of the model's
            training data. Counts will do. Without it, the rows are taken to have that very mix, as held-out
            rows do, and the result is their mean probabilities with the sampling noise smoothed out.

    Examples:
        >>> ts.estimate_priors([[1.0, 0.0]] * 2 + [[0.0, 1.0]], [1, 1]).round(decimals=2)
        tensor([0.5000, 0.5000], dtype=torch.float64)
        >>> ts.estimate_priors([[1.0, 0.0]] * 2000 + [[0.0, 1.0]] * 1000, [1, 1]).round(decimals=2)
        tensor([0.6400, 0.3600], dtype=torch.float64)
    """
    probs = to_float64(checks.probs(probs))
    checks.some_rows("probs", len(probs))
    if model_priors is None:
        return _smoothed_mean(probs)
    old = checks.per_class("model_priors", model_priors)
    checks.same_classes(probs.shape[1], len(old), "model_priors")
    if not old.all():
        raise ValueError("model_priors must be above 0 for every class")
    old = (old / old.sum()).to(probs)
    likelihoods = probs / old
    return _shrunk_to(_flattened(old, likelihoods), likelihoods)


def _grid(low: float, high: float, like: Tensor) -> Tensor:
    return torch.linspace(low, high, _GRID, dtype=like.dtype, device=like.device)


def _log_likelihoods(weights: Tensor, ratios: Tensor) -> Tensor:
    """[G], of w·A + (1 − w)·B for `weights` w [G]. Each row is `ratios` [n, 1] times likelier under B."""
    return (weights + (1 - weights) * ratios).log().sum(0)


def _flattened(old: Tensor, likelihoods: Tensor) -> Tensor:
    """The posterior mean of a mix [N] on the line from `old` to equal frequencies, from p/old [n, N]."""
    weights = _grid(0, 1, old)
    weight = _log_likelihoods(weights, likelihoods.mean(1, keepdim=True)).softmax(0) @ weights
    return weight * old + (1 - weight) / len(old)


def _shrunk_to(old: Tensor, likelihoods: Tensor) -> Tensor:
    """λ·`old` + (1 − λ)·the mean posterior, [N], with λ and each row's posterior from the other rows."""
    likelihoods /= (likelihoods @ old)[:, None]
    weights = _grid(-10, 10, old).sigmoid()
    weights[-1] = 1
    priors, posteriors = old, likelihoods * old
    for _ in range(_STEPS if len(posteriors) > 1 else 0):
        others = (posteriors.sum(0) - posteriors).clamp_(min=0).div_(len(posteriors) - 1)
        fits = _log_likelihoods(weights, (others * likelihoods).sum(1, keepdim=True))
        weight = weights[fits >= fits.max() - _EVIDENCE].max()
        posteriors = others.lerp_(old, weight).mul_(likelihoods)
        posteriors /= posteriors.sum(1, keepdim=True)
        before, priors = priors, posteriors.mean(0).lerp(old, weight)
        if (priors - before).abs().sum() < _TOLERANCE:
            break
    return priors


def _smoothed_mean(probs: Tensor) -> Tensor:
    """The posterior mean [N] of each column's mean, under a prior that is fitted to all the columns.

    A column's sum is taken for a Poisson count, in the unit that gives it its variance. With few rows for
    each class, the plain mean would mostly tell which classes happened to be drawn.
    """
    variance = probs.var(0, correction=0).sum() if len(probs) > 1 else probs.new_ones(())
    counts, levels = probs.sum(0) / variance.clamp(min=1e-6), _grid(0, 1, probs)
    evenly_spaced = counts.min().sqrt().lerp(counts.max().sqrt(), levels).square()
    rates = torch.cat([evenly_spaced, counts.quantile(levels)]).clamp(min=counts.mean().clamp(max=10) / 100)
    likelihoods, prior = (counts[:, None] * rates.log() - rates).softmax(1), torch.ones_like(rates)
    for _ in range(2 * _STEPS):
        prior = prior * ((likelihoods @ prior).reciprocal() @ likelihoods) / len(counts)
    means = likelihoods @ (prior * rates) / (likelihoods @ prior)
    return means / means.sum()

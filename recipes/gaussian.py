"""A Bayesian Gaussian model of each class, with leave-one-out likelihoods in closed form."""

import math

import torch
from torch import Tensor


def leave_one_out(x: Tensor, labels: Tensor, names: list[str]) -> Tensor:
    """log f_i(x) for every row of `x` [n, d] and every class i, [n, N], as if the row were not in the data.

    Each class has an unknown mean and covariance under Jeffreys' prior |Σ|^−(d+1)/2, the flat limit of the
    normal-inverse-Wishart. Given k rows with the scatter matrix S, the predictive density is a multivariate t
    with k − d degrees of freedom, centred on their mean, with the scale S·(k+1)/(k·(k−d)).
    """
    traits, columns = x.shape[1], []
    for label, name in enumerate(names):
        own = labels == label
        count = int(own.sum())
        if count < traits + 2:
            raise ValueError(
                f"{name!r} has {count} rows, but {traits} traits need {traits + 2}; use fewer traits"
            )
        offsets = x - x[own].mean(0)
        factor, failed = torch.linalg.cholesky_ex(offsets[own].T @ offsets[own])
        distance = torch.linalg.solve_triangular(factor, offsets.T, upper=False).square().sum(0)
        log_det = 2 * factor.diagonal().log().sum()
        # Dropping a row takes a matrix of rank one off S, and moves the mean away from that row.
        stretch = count / (count - 1)
        left = 1 - stretch * distance[own]
        # A factor's diagonal, over its row, is the fraction of a trait's spread that the earlier ones leave.
        if failed or not (left.min() > 1e-9 and (factor.diagonal() / factor.norm(dim=1)).min() > 1e-6):
            raise ValueError(
                f"within {name!r}, a trait is constant or follows from the others, at least once a row is "
                "left out; drop that trait"
            )
        column = _log_t(count, traits, log_det, distance)
        column[own] = _log_t(count - 1, traits, log_det + left.log(), stretch**2 * distance[own] / left)
        columns.append(column)
    return torch.column_stack(columns)


def _log_t(rows: int, traits: int, log_det: Tensor, distance: Tensor) -> Tensor:
    """The predictive log density from log |S| and the squared distance from the mean under S⁻¹."""
    spread = (rows + 1) / rows
    constant = (
        math.lgamma(rows / 2) - math.lgamma((rows - traits) / 2) - traits / 2 * math.log(math.pi * spread)
    )
    return constant - log_det / 2 - rows / 2 * (distance / spread).log1p()

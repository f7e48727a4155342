"""The few weights of a sum of scores, by cross-entropy."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core.arithmetic import at_labels

_RIDGE = 0.1
_CHUNK_ENTRIES = 2**20


def better_weights(
    terms: Tensor, labels: Tensor, rival: Tensor, independent: int
) -> tuple[Tensor, float] | None:
    """w [E] such that softmax(terms·w) beats the log-probabilities `rival` [n, N], and the gain for each row.

    `terms` [n, N, E] is overwritten. Only the classes that `rival` does not rule out take part. The result is
    None unless the gain in the log-likelihood of the `independent` rows is over E + 5, which chance
    alone gives about once in a thousand times.
    """
    usable = at_labels(rival, labels).isfinite()
    if (count := int(usable.sum())) < 2:
        return None
    size = max(1, _CHUNK_ENTRIES // terms[0].numel())
    parts = zip(*(t.split(size) for t in (terms, labels, rival, usable)), strict=True)
    chunks = [(x, y, r) if u.all() else (x[u], y[u], r[u]) for x, y, r, u in parts]
    for x, y, r in chunks:  # A row's scores count from its true class, so large ones do not cancel later.
        x.sub_(x[torch.arange(len(y), device="cpu"), y][:, None]).masked_fill_(r.isneginf()[:, :, None], 0)
    squares = torch.stack([x.square().mean(1).sum(0) for x, _, _ in chunks]).sum(0)
    scale = (squares / count).sqrt().clamp(min=1e-6).cpu().double()

    def derivatives(w: Tensor) -> tuple[float, Tensor, Tensor]:
        """Of the total loss, in units in which every term has the spread 1."""
        loss, slope, curvature = (
            0.0,
            torch.zeros_like(w),
            torch.zeros(len(w), len(w), dtype=w.dtype, device="cpu"),
        )
        for x, y, r in chunks:
            log_probs = (x @ (w / scale).to(x)).masked_fill_(r.isneginf(), -math.inf).log_softmax(1)
            weighted = log_probs.exp()[:, :, None] * x
            means = weighted.sum(1)
            loss -= float(at_labels(log_probs, y).sum())
            slope += means.sum(0).cpu()
            curvature += (weighted.flatten(0, 1).T @ x.flatten(0, 1) - means.T @ means).cpu()
        return loss, slope / scale, curvature / scale.outer(scale)

    w = torch.zeros_like(scale)
    loss, slope, curvature = derivatives(w)
    for _ in range(50):  # Newton's method. The loss is convex.
        gradient = slope + _RIDGE * w
        step = torch.linalg.solve(curvature + _RIDGE * torch.eye(len(w), device="cpu"), gradient)
        if gradient @ step < 0.01:
            break
        for _ in range(20):
            found = derivatives(w - step)
            if found[0] + _RIDGE / 2 * (w - step).square().sum() <= loss + _RIDGE / 2 * w.square().sum():
                break
            step = step / 2
        else:
            break
        w, (loss, slope, curvature) = w - step, found
    gain = (sum(float(F.cross_entropy(r, y, reduction="sum")) for _, y, r in chunks) - loss) / count
    return ((w / scale).to(terms), gain) if gain * min(count, independent) > len(w) + 5 else None

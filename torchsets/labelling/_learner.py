"""The model that labels a pool. No promise rests on it: a better one just labels more."""

import itertools
from collections.abc import Callable
from functools import cached_property

import numpy as np

from torchsets._core.grouping import Array
from torchsets.data import Outputs

SHORTLIST = 3
_MOST_LABELS, _ANCHORS, _CLUSTERED, _CELLS = 2000, 1000, 10000, 2**22
_RULED_OUT = -1e4
_FEWEST_TO_CORRECT, _CLEAR_GAIN = 50, 4
"""Labels change the model's own scores only if they are so many, and raise the log-likelihood by so much."""

Scorer = Callable[[slice], Array]


class Learner:
    """Kernel ridge regression on the features of a pool, added to its logits if it has any."""

    def __init__(self, pool: Outputs, classes: int) -> None:
        self._pool, self._classes = pool, classes

    def guesses(self, labels: Array, frozen: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Each row's best classes [n, up to 3], and the log-odds [n] of the first.

        Both `labels` and `frozen` are [n], and negative where a row has none. A frozen class comes first.
        """
        known = rng.permutation(np.flatnonzero(labels >= 0))[:_MOST_LABELS]
        if self._pool.kind == "features":
            scorer = self._from_features(known, labels[known], rng)
        else:
            scorer = self._from_logits(known, labels[known])
        best = np.empty((len(labels), min(SHORTLIST, self._classes)), np.int64)
        odds, step = np.empty(len(labels)), _CELLS // max(self._classes, _MOST_LABELS + _ANCHORS) + 1
        for rows in (slice(start, start + step) for start in range(0, len(labels), step)):
            scores = scorer(rows)
            for place in range(best.shape[1]):
                top = scores.argmax(1)
                best[rows, place] = top if place else np.where(frozen[rows] < 0, top, frozen[rows])
                chosen = np.arange(len(top)), best[rows, place]
                own, scores[chosen] = scores[chosen], -np.inf
                if not place:
                    odds[rows] = own - _log_sum_exp(scores)
        return best, odds

    def typical(self, among: Array, count: int, rng: np.random.Generator) -> Array:
        """Up to `count` rows from `among`, each the nearest to the centre of a cluster."""
        rows = rng.permutation(among)[: max(_CLUSTERED, count)]
        centres = (x := self._points[rows])[:count]
        for _ in range(6):
            sums = 1e-3 * centres
            np.add.at(sums, (x @ centres.T).argmax(1), x)
            centres = _unit(sums)
        return rows[np.unique((centres @ x.T).argmax(1))]

    def _logits(self, rows: slice | Array) -> Array:
        """With a largest value of 0, and `_RULED_OUT` as the least."""
        values = self._pool._values[rows].cpu().float()
        logits = values.log() if self._pool.kind == "probs" else values
        return (logits - logits.amax(1, keepdim=True)).clamp(min=_RULED_OUT).numpy()

    def _scaled(self, rows: slice | Array) -> Array:
        """The logits at a common scale. Evening out half of their spread ranks a network's errors best."""
        logits = self._logits(rows)
        return 3 * logits / np.sqrt(self._usual_spread * _spread(logits))[:, None]

    @cached_property
    def _usual_spread(self) -> float:
        return float(_spread(self._logits(slice(None, None, len(self._pool) // 2000 + 1))).mean())

    @cached_property
    def _points(self) -> Array:
        """[n, D], centred and of length 1."""
        if (features := self._pool.features) is not None:
            x = features.detach().cpu().float().numpy()
        else:
            x = self._logits(slice(None)).clip(min=-30)
            x -= x.mean(1, keepdims=True)
        return _unit(x - x.mean(0))

    def _from_features(self, known: Array, labels: Array, rng: np.random.Generator) -> Scorer:
        """A second regression learns from what the first says of some more rows, and so follows clusters."""
        x, targets = self._points, self._one_hot(labels)
        anchors = x[np.append(known, rng.permutation(len(x))[:_ANCHORS])]
        first = _inverse(x[known], 0.1) @ targets
        scores = 10 * _kernel(anchors[len(known) :], x[known]) @ first
        soft = np.exp(scores - _log_sum_exp(scores)[:, None])
        weights = np.linalg.solve(
            _kernel(anchors, anchors) + np.eye(len(anchors)), np.vstack([targets, soft])
        )
        weights[: len(known)] += first
        weights = 10 * weights.astype(np.float32)
        return lambda rows: _kernel(x[rows], anchors) @ weights

    def _from_logits(self, known: Array, labels: Array) -> Scorer:
        """The two parts are weighted by the likelihood of each label when it is left out."""
        if len(known) < _FEWEST_TO_CORRECT:
            return self._scaled
        x, targets, logits = self._points[known], self._one_hot(labels), self._scaled(known)
        weights = (inverse := _inverse(x, 0.5)) @ targets
        left_out = targets - weights / inverse.diagonal()[:, None]

        def fit(pair: tuple[float, float]) -> float:
            scores = pair[0] * logits + pair[1] * left_out
            own = scores[np.arange(len(x)), labels] - _log_sum_exp(scores)
            return float(own.clip(min=-20).sum()) - _CLEAR_GAIN * (pair[1] > 0)

        a, b = max(itertools.product((0.03, 0.1, 0.2, 0.3, 0.45, 0.7, 1, 1.5, 3), (0, 1, 2, 4, 8)), key=fit)
        if not b:
            return self._scaled
        weights *= b / min(a, 1)
        return lambda rows: max(a, 1) * self._scaled(rows) + _kernel(self._points[rows], x) @ weights

    def _one_hot(self, labels: Array) -> Array:
        return (labels[:, None] == np.arange(self._classes)).astype(np.float32)


def _unit(x: Array) -> Array:
    x /= np.sqrt(np.einsum("ij,ij->i", x, x)).clip(min=1e-20)[:, None]
    return x


def _kernel(x: Array, other: Array) -> Array:
    products = x @ other.T
    products -= 1
    return np.exp(products, out=products)


def _inverse(x: Array, ridge: float) -> Array:
    return np.linalg.inv(_kernel(x, x) + ridge * np.eye(len(x), dtype=np.float32))


def _spread(logits: Array) -> Array:
    return logits.std(1, where=logits > _RULED_OUT).clip(min=1e-6)


def _log_sum_exp(x: Array) -> Array:
    top = x.max(1)
    return top + np.log(np.exp((x - top[:, None]).clip(min=-60)).sum(1))

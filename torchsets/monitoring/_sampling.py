"""Make the rows that have labels a fair sample of all rows, as far as their acceptance shows."""

import math

import numpy as np

from torchsets._core.grouping import Array

_STANDARD_ERRORS, _CHANCE = 4.5, 1e-6
_MOST_EXCESS = 1.5


class Sampling:
    """`usual` is the acceptance rate at calibration, or None if that is unknown.

    `counts` [5] has the accepted rows and all rows of the stream, the same for labels that came late or for
    only some rows, and how many labelled rows have come since the last one that was accepted.
    `excess` [1] is how many more accepted rows have counted towards the coverage than the stream's mix has.
    """

    def __init__(self, usual: float | None) -> None:
        self.usual, self.counts, self.excess = usual, np.zeros(5, np.int64), np.zeros(1)

    def add_rows(self, accepted: Array) -> None:
        self.counts[:2] += [int(accepted.sum()), len(accepted)]

    def add_labelled(self, accepted: Array, are_picked: bool, are_the_rest: bool) -> Array:
        """Return how much each of these rows [B] counts towards the coverage of all rows, from 0 to 1.

        Labels `are_picked` if they came late or for only some rows, and `are_the_rest` if every row now has
        one. Picked labels may favour accepted or rejected rows, and `doubt` would show that only after they
        had raised an alarm. So they always count in the stream's own mix of the two.
        """
        is_fair = not are_picked or (are_the_rest and self.doubt() is None)
        if are_picked:
            self.counts[2:4] += [int(accepted.sum()), len(accepted)]
        self.counts[4] = accepted[::-1].argmax() if accepted.any() else self.counts[4] + len(accepted)
        rate = self.counts[0] / self.counts[1] if self.counts[1] else self.usual
        if is_fair or rate is None or not (steps := accepted - rate).any():
            return np.full(len(accepted), float(not self._are_all_rejected()))
        weights, excess = [], float(self.excess[0])
        for step in steps.tolist():
            before, excess = excess, max(-_MOST_EXCESS, min(_MOST_EXCESS, excess + step))
            weights.append((excess - before) / step if step else 1)
        self.excess[0] = excess
        return np.array(weights)

    def _are_all_rejected(self) -> bool:
        return bool(self.usual and (1 - self.usual) ** int(self.counts[4]) < _CHANCE)

    def doubt(self) -> str | None:
        """Why the labelled rows seem not to be a random sample, if they do."""
        accepted, rows, own_accepted, own, streak = self.counts.tolist()
        if self._are_all_rejected():
            return f"the last {streak} labelled rows were all rejected"
        if rows and own:
            rate = (accepted + own_accepted) / (rows + own)
            error = math.sqrt(rate * (1 - rate) * (1 / own + 1 / rows))
            # The second term is for small counts, where the error alone is too hopeful.
            if abs(own_accepted / own - accepted / rows) > _STANDARD_ERRORS * error + 3 / own:
                rates = own_accepted / own, accepted / rows
                return f"{rates[0]:.0%} of the labelled rows were accepted, against {rates[1]:.0%} of all"
        return None

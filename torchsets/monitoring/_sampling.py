"""Whether the rows that have labels are a fair sample of all rows, as far as their acceptance shows."""

import math

import numpy as np

from torchsets.monitoring._wealth import Array

_STANDARD_ERRORS, _CHANCE = 4.5, 1e-6


class Sampling:
    """`usual` is the acceptance rate at calibration, or None if that is unknown.

    `counts` [5] has the accepted rows and all rows of the stream, the same for labels that came late or for
    only some rows, and how many labelled rows have come since the last one that was accepted.
    """

    def __init__(self, usual: float | None) -> None:
        self.usual, self.counts = usual, np.zeros(5, np.int64)

    def add_rows(self, accepted: Array) -> None:
        self.counts[:2] += [int(accepted.sum()), len(accepted)]

    def add_labelled(self, accepted: Array, are_picked: bool) -> None:
        if are_picked:
            self.counts[2:4] += [int(accepted.sum()), len(accepted)]
        self.counts[4] = accepted[::-1].argmax() if accepted.any() else self.counts[4] + len(accepted)

    def doubt(self) -> str | None:
        """Why the labelled rows seem not to be a random sample, if they do."""
        accepted, rows, own_accepted, own, streak = self.counts.tolist()
        if self.usual and streak and (1 - self.usual) ** streak < _CHANCE:
            return f"the last {streak} labelled rows were all rejected"
        if rows and own:
            rate = (accepted + own_accepted) / (rows + own)
            error = math.sqrt(rate * (1 - rate) * (1 / own + 1 / rows))
            # The second term is for small counts, where the error alone is too hopeful.
            if abs(own_accepted / own - accepted / rows) > _STANDARD_ERRORS * error + 3 / own:
                rates = own_accepted / own, accepted / rows
                return f"{rates[0]:.0%} of the labelled rows were accepted, against {rates[1]:.0%} of all"
        return None

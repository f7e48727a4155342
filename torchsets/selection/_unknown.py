"""Flag the rows that are unlike the held-out ones."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import by_rows
from torchsets._core.devices import cast_to, unfitted
from torchsets._core.draws import shuffled
from torchsets._core.errors import TooFewRowsWarning, warn
from torchsets._parts.fitted import Calibrated, ThresholdFacts
from torchsets._parts.part import digest
from torchsets.results._guarantee import AtOneRank, Guarantee, percent
from torchsets.results._prediction import Prediction
from torchsets.stages._stage import centred


@dataclass(frozen=True, kw_only=True)
class UnknownFacts(ThresholdFacts):
    """Another `remembered` rows shaped the score. A row had so many `features`, or 0."""

    remembered: int
    features: int
    classes: int


class Unknown(Calibrated[UnknownFacts]):
    """Flags rows that are unlike the held-out ones, and at most a fraction `alpha` of ordinary rows.

    A row's strangeness adds up three standardised signs: the cosine distance to its k-th nearest remembered
    row, by features or else by logits; a low top probability; and a low log Σ exp of the logits. Half of the
    calibration rows are remembered, and the others set the threshold by a conformal rank.

    Args:
        alpha: the fraction of ordinary rows that may be flagged.
        neighbors: k, the number of remembered rows that a row must be near.
        memory: the most rows to remember. Their features become part of the predictor.
        seed: fixes the halves.

    Examples:
        >>> rows = ts.Outputs(logits=torch.randn(500, 3), features=torch.randn(500, 4) + 3)
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), unknown=ts.Unknown(0.05)).calibrate(rows)
        >>> classifier(ts.Outputs(logits=torch.zeros(1, 3), features=-torch.ones(1, 4))).unknown
        tensor([True])
    """

    _settings = ("alpha", "neighbors", "memory", "seed")
    _facts_type = UnknownFacts
    threshold: Tensor
    points: Tensor  # [M, D], of length 1.
    center: Tensor  # [3], of the signs.
    scale: Tensor

    def __init__(self, alpha: float, *, neighbors: int = 5, memory: int = 10000, seed: int = 0) -> None:
        super().__init__()
        self.alpha = checks.number("alpha", alpha, 0, 1, "()")
        self.neighbors, self.memory = (
            checks.integer("neighbors", neighbors, 1),
            checks.integer("memory", memory, 2),
        )
        self.seed = checks.integer("seed", seed, 0)
        for name in ("threshold", "points", "center", "scale"):
            self.register_buffer(name, unfitted())

    @torch.no_grad()
    def calibrate(self, logits: Any, features: Any = None) -> Self:
        """From the logits [n, N] of ordinary rows, and maybe their features [n, D]. No labels are needed."""
        logits = checks.logits(logits)
        if features is not None:
            features = checks.finite(
                "features", checks.floats("features", checks.per_row("features", features, logits))
            ).flatten(1)
        if len(logits) < 4:
            raise ValueError(f"Unknown has {len(logits)} rows, and needs at least 4; give more")
        order = shuffled(len(logits), self.seed).to(logits.device)
        kept, rest = order.tensor_split([min(self.memory, len(order) // 2)])
        x = centred(logits) if features is None else features
        self.points = F.normalize(to_float64(x[kept])).float()
        spread, self.center = torch.std_mean(self._signs(logits[kept], x[kept]), 0)
        self.scale = torch.where(spread > 1e-6, 1 / spread, 0)
        scores = self._strangeness(logits[rest], x[rest]).sort(descending=True).values
        place = math.floor(Fraction(str(self.alpha)) * (len(rest) + 1))
        self.threshold = scores[place - 1].clone() if place else scores.new_tensor(math.inf)
        width = 0 if features is None else features.shape[1]
        self._facts = UnknownFacts(
            rows=len(rest),
            digest=digest(self.threshold),
            remembered=len(kept),
            features=width,
            classes=logits.shape[1],
        )
        if not place:
            needed = 2 * math.ceil(1 / self.alpha)
            warn(
                f"Unknown(alpha={self.alpha}) needs {needed} rows, got {len(logits)}; nothing is flagged",
                TooFewRowsWarning,
            )
        return self

    def strangeness(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        """[B], larger for a row that is less like the calibration's. Above `threshold`, it is flagged."""
        facts = self._calibration()
        checks.same_classes(logits.shape[1], facts.classes, "the calibration")
        if not facts.features:
            return self._strangeness(logits, centred(logits))
        if features is None or features.flatten(1).shape[1] != facts.features:
            raise ValueError(
                f"Unknown was calibrated on {facts.features} features a row; give the same features, as with "
                "Outputs(logits=…, features=…)"
            )
        return self._strangeness(logits, features.flatten(1))

    def forward(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        """Which rows are flagged, a boolean [B]."""
        scores = self.strangeness(logits, features)
        return scores > cast_to(self.threshold, scores)

    def _strangeness(self, logits: Tensor, x: Tensor) -> Tensor:
        signs = self._signs(logits, x)
        return ((signs - cast_to(self.center, signs)) * cast_to(self.scale, signs)).sum(1).float()

    def _signs(self, logits: Tensor, x: Tensor) -> Tensor:
        """[B, 3], in float64, so that rounding hides the order of the sums."""

        def signs(logits: Tensor, x: Tensor) -> Tensor:
            z, x = to_float64(logits), to_float64(x)
            cosines = x @ cast_to(self.points, x).T / x.square().sum(1, keepdim=True).sqrt().clamp(min=1e-12)
            top = cosines.topk(min(self.neighbors + 1, self.points.shape[0])).values
            # A remembered row skips itself, and so scores as a new one would.
            nearest = torch.where(top[:, 0] > 1 - 1e-6, top[:, -1], top[:, -2])
            return torch.column_stack([-nearest, -z.softmax(1).amax(1), -z.logsumexp(1)])

        return by_rows(signs, 32 * (self.points.shape[0] + x.shape[1] + logits.shape[1]), logits, x)

    def guarantees(self) -> list[Guarantee]:
        """That few ordinary rows are flagged."""
        facts = self._calibration()
        text = f"At most {percent(self.alpha)} of the rows are flagged as unknown, {facts.scope}."
        return [_FewFlagged(text, self.alpha, name="flagged as unknown", rows=facts.rows)]

    def _notes(self) -> list[str]:
        facts = self._calibration()
        read = "features" if facts.features else "logits"
        return [
            "Nothing says how many strange rows are flagged.",
            f"It compares the {read} with those of {facts.remembered} more. A flagged row is never accepted.",
        ]


class _FewFlagged(AtOneRank):
    needs_labels, _monitor_words = False, ("unknown rows", "rows flagged as unknown")

    def failures(self, prediction: Prediction, labels: Tensor) -> tuple[Tensor, Tensor]:
        assert prediction.unknown is not None
        return torch.zeros_like(prediction.unknown, dtype=torch.long), prediction.unknown.float()

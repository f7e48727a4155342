"""What the most similar labelled rows say about a new one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._arithmetic import top_class, widest
from torchsets._chunks import by_rows
from torchsets._part import Fitted
from torchsets.selection._head import inverse_spread

_NEIGHBORS = 50
_MAX_WIDTH = 1024


class Neighbors(Fitted):
    """A memory of M labelled rows, compared by the cosine of vectors that are whitened within the classes.

    Attributes:
        center: [D].
        projection: [D, W], with W ≤ 1024.
        points: [M, W], of length 1.
        labels: [M].
    """

    _sized_by_data = True
    center: Tensor
    projection: Tensor
    points: Tensor
    labels: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("center", "projection", "points", "labels"):
            self.register_buffer(name, torch.empty(0))

    def remember(self, x: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        """Keep the rows `x` [M, D] with their true classes [M]."""
        spread, center = torch.std_mean(x.float(), 0, correction=0)
        if x.shape[1] <= _MAX_WIDTH:
            basis = inverse_spread(spread, center).diag()
        else:
            random = torch.randn(x.shape[1], _MAX_WIDTH, generator=generator, dtype=torch.float32).to(center)
            basis = inverse_spread(spread, center)[:, None] * random / x.shape[1] ** 0.5
        scaled = widest((x.float() - center) @ basis)
        counts = labels.bincount().clamp(min=1)[:, None]
        within = (
            scaled
            - (scaled.new_zeros(len(counts), scaled.shape[1]).index_add(0, labels, scaled) / counts)[labels]
        )
        # Half of the covariance is taken to be the identity, since there are few rows for so many entries.
        covariance = within.T @ within / len(x) + torch.eye(within.shape[1]).to(within)
        whitened = torch.linalg.solve_triangular(
            torch.linalg.cholesky(covariance), widest(basis).T, upper=False
        )
        self.center, self.projection, self.labels = center, whitened.T.float().contiguous(), labels.clone()
        self.points = by_rows(lambda rows: self._embed(rows).float(), 32 * x.shape[1], x)

    def forward(
        self, x: Tensor, logits: Tensor, mask: Tensor, units: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Statistics [B, 14] of each row's neighbours, from vectors [B, D], finite logits and sets.

        `units`, for these rows [B] and for the memory [M], hides from a row those of its own unit.
        """
        points = widest(self.points)

        def statistics(x: Tensor, logits: Tensor, mask: Tensor, *own: Tensor) -> Tensor:
            similarity = self._embed(x) @ points.T
            if units is not None:
                similarity.masked_fill_(own[0][:, None] == units[1], -1)
            nearest, index = similarity.topk(min(_NEIGHBORS, len(points)))
            # The last neighbour has the weight 0, so it does not matter which of several tied rows that is.
            lead = nearest - nearest[:, -1:]
            closeness = lead / lead[:, :1].clamp(min=1e-4)
            columns = [nearest[:, :5].mean(1), lead[:, 0]]
            for weights in (closeness, closeness**4):
                shares = weights / weights.sum(1, keepdim=True).clamp(min=1)
                votes = torch.zeros_like(widest(logits)).scatter_add(1, self.labels[index], shares)
                joint = ((votes + 0.01).log() + logits).softmax(1)
                for inside in (top_class(logits), mask):
                    columns += [
                        ((votes * inside).sum(1) + 0.01).log(),
                        ((votes * ~inside).amax(1) + 0.01).log(),
                        ((joint * ~inside).sum(1) + 1e-5).log() - ((joint * inside).sum(1) + 1e-5).log(),
                    ]
            return torch.column_stack(columns)

        size = 16 * (len(points) + x.shape[1]) + 64 * logits.shape[1]
        return by_rows(statistics, size, x, logits, mask, *(units or ())[:1])

    def _embed(self, x: Tensor) -> Tensor:
        return F.normalize((widest(x) - self.center) @ widest(self.projection), dim=1)

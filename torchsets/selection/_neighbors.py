"""What the most similar labelled rows say about a new one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core.arithmetic import to_float64, top_class
from torchsets._core.chunks import by_rows
from torchsets._core.devices import cast_to, on_host, unfitted
from torchsets._parts.fitted import Facts, Fitted
from torchsets.selection._head import inverse_spread

_NEIGHBORS = 50
_SHORTLIST = 80
_MAX_WIDTH = 1024
_SMALL_MEMORY = 2**20


class Neighbors(Fitted[Facts]):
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
            self.register_buffer(name, unfitted())

    def remember(self, x: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        """Keep the rows `x` [M, D] with their true classes [M]."""
        spread, center = torch.std_mean(x.float(), 0, correction=0)
        if x.shape[1] <= _MAX_WIDTH:
            basis = inverse_spread(spread, center).diag()
        else:
            random = torch.randn(
                x.shape[1], _MAX_WIDTH, generator=generator, dtype=torch.float32, device="cpu"
            ).to(center)
            basis = inverse_spread(spread, center)[:, None] * random / x.shape[1] ** 0.5
        scaled = to_float64((x.float() - center) @ basis)
        counts = labels.bincount().clamp(min=1)[:, None]
        within = (
            scaled
            - (scaled.new_zeros(len(counts), scaled.shape[1]).index_add(0, labels, scaled) / counts)[labels]
        )
        # Half of the covariance is taken to be the identity, since there are few rows for so many entries.
        covariance = within.T @ within / len(x) + torch.eye(within.shape[1], device="cpu").to(within)
        whitened = torch.linalg.solve_triangular(
            torch.linalg.cholesky(covariance), to_float64(basis).T, upper=False
        )
        self.center, self.projection, self.labels = center, whitened.T.float().contiguous(), labels.clone()
        self.points = by_rows(lambda rows: self._embed(rows).float(), 32 * x.shape[1], x)

    def forward(
        self, x: Tensor, logits: Tensor, mask: Tensor, units: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Statistics [B, 14] of each row's neighbours, from vectors [B, D], finite logits and sets.

        `units`, for these rows [B] and for the memory [M], hides from a row those of its own unit.
        """
        # Training casts the memory for its own time alone.
        points = None if units is None else to_float64(self.points)

        def statistics(x: Tensor, logits: Tensor, mask: Tensor, *own: Tensor) -> Tensor:
            if units is None or points is None:
                nearest, index = self._nearest(self._embed(x))
            else:
                similarity = (self._embed(x) @ points.T).masked_fill_(own[0][:, None] == units[1], -1)
                nearest, index = similarity.topk(min(_NEIGHBORS, len(points)))
            # The last neighbour has the weight 0, so it does not matter which of several tied rows that is.
            lead = nearest - nearest[:, -1:]
            closeness = lead / lead[:, :1].clamp(min=1e-4)
            columns = [nearest[:, :5].mean(1), lead[:, 0]]
            for weights in (closeness, closeness**4):
                fractions = weights / weights.sum(1, keepdim=True).clamp(min=1)
                votes = torch.zeros_like(to_float64(logits)).scatter_add(1, self.labels[index], fractions)
                joint = ((votes + 0.01).log() + logits).softmax(1)
                for inside in (top_class(logits), mask):
                    columns += [
                        ((votes * inside).sum(1) + 0.01).log(),
                        ((votes * ~inside).amax(1) + 0.01).log(),
                        ((joint * ~inside).sum(1) + 1e-5).log() - ((joint * inside).sum(1) + 1e-5).log(),
                    ]
            return torch.column_stack(columns)

        size = 16 * (len(self.points) + x.shape[1]) + 64 * logits.shape[1]
        return by_rows(statistics, size, x, logits, mask, *(units or ())[:1])

    def _nearest(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and the indices [B, K] of the points nearest to `queries` [B, W], in float64.

        On a CPU, a search in float32 shortlists the points of a large memory, which then needs no copy.
        """
        if on_host(queries) and self.points.numel() > _SMALL_MEMORY:
            rough, index = (queries.float() @ self.points.T).topk(_SHORTLIST)
            exact = by_rows(self._cosines, 64 * self.points.shape[1] * _SHORTLIST, queries, index)
            nearest, places = exact.topk(_NEIGHBORS)
            # The bound on float32's rounding, or more where torch is set to multiply at a lower precision.
            error = (4 * (exact - rough).abs().amax(1)).clamp(min=self.points.shape[1] * 2**-23)
            if (rough[:, -1] + error < nearest[:, -1]).all():
                return nearest, index.gather(1, places)
        return (queries @ cast_to(self.points, queries).T).topk(min(_NEIGHBORS, len(self.points)))

    def _cosines(self, queries: Tensor, index: Tensor) -> Tensor:
        return (to_float64(self.points[index]) @ queries[:, :, None])[:, :, 0]

    def _embed(self, x: Tensor) -> Tensor:
        x = to_float64(x) - self.center
        return F.normalize(x @ cast_to(self.projection, x), dim=1)

"""A learned correction to the plug-in risk.

Most of its gain comes from the labels of similar rows. On held-out CIFAR-100 rows, distances to class
prototypes and the disagreement between views added next to nothing beside those, so the head reads neither.
Multi-label rows have no neighbours.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import entropy_terms, to_float64, top_class
from torchsets._core.chunks import by_class_rows, by_rows
from torchsets._core.devices import cast_to, on_host, unfitted
from torchsets._core.modules import without_autocast
from torchsets._parts.fitted import Facts, Fitted
from torchsets.selection._head import (
    LOG_FLOOR,
    Encoded,
    Evidence,
    Head,
    HeadFacts,
    Targets,
    finite_logits,
    inverse_spread,
    log_risk,
    vectors,
)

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
            random = _normal(x.shape[1], _MAX_WIDTH, generator).to(center)
            basis = inverse_spread(spread, center)[:, None] * random / x.shape[1] ** 0.5
        scaled = to_float64((x.float() - center) @ basis)
        counts = labels.bincount().clamp(min=1)[:, None]
        means = scaled.new_zeros(len(counts), scaled.shape[1]).index_add(0, labels, scaled) / counts
        within = scaled - means[labels]
        # Half of the covariance is taken to be the identity, since there are few rows for so many entries.
        covariance = within.T @ within / len(x) + torch.eye(within.shape[1], device="cpu").to(within)
        root = torch.linalg.cholesky(covariance)
        whitened = torch.linalg.solve_triangular(root, to_float64(basis).T, upper=False)
        self.center, self.projection, self.labels = center, whitened.T.float().contiguous(), labels.clone()
        self.points = by_rows(lambda rows: self._embed(rows).float(), 32 * x.shape[1], x)

    def forward(
        self, x: Tensor, logits: Tensor, mask: Tensor, units: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Statistics [B, 14] of each row's neighbours, from vectors [B, D], finite logits and sets.

        `units` holds the units of these rows [B] and of the memory [M]. No row's neighbour shares its unit.
        """
        # Only training, which gives `units`, makes this float64 copy of the memory, and it does not keep it.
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


_RANKS = 5


class Residual(Head):
    """The uncertainty is log(plug-in risk) + a network of one hidden layer + a bias for the top class.

    The network reads statistics of the logits, any features, and the labels of the most similar training
    rows. Its output and the biases start at 0, so an untrained head ranks rows as the plug-in risk does, and
    training only has to learn where that is wrong. The sizes come from the training rows.

    Args:
        hidden: the width of the network.
        memory: the most training rows to keep for that comparison, which is by features or else by logits.
            They become part of the head's state. 0 keeps none.

    Examples:
        >>> logits, features, labels = torch.randn(200, 3), torch.randn(200, 2), torch.randint(3, (200,))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Residual())
        >>> classifier.fit(ts.Outputs(logits=logits, features=features, labels=labels)).summary.rows
        {'head': 200}
    """

    _settings = ("hidden", "memory")
    _sized_by_data = True
    center: Tensor
    scale: Tensor

    def __init__(self, hidden: int = 64, memory: int = 20000) -> None:
        super().__init__()
        self.hidden = checks.integer("hidden", hidden, 1)
        self.memory = checks.integer("memory", memory, 0)
        self.neighbors = Neighbors()
        self.register_buffer("center", unfitted())
        self.register_buffer("scale", unfitted())
        self.input_weight = nn.Parameter(unfitted())
        self.input_bias = nn.Parameter(unfitted())
        self.output_weight = nn.Parameter(unfitted())
        self.class_bias = nn.Parameter(unfitted())

    def prepare(self, evidence: Evidence, generator: torch.Generator) -> None:
        units = torch.arange(len(evidence), device="cpu")
        self._prepare_fold(evidence, Targets(0, evidence.risk, None, units, generator))

    def forward(self, evidence: Evidence) -> Tensor:
        if not len(self.center):
            return log_risk(evidence)
        checks.same_classes(evidence.probs.shape[1], len(self.class_bias), "the head's training data")
        with without_autocast(evidence.risk.device):
            x = evidence.inputs if isinstance(evidence, Encoded) else self._encode(evidence)
            # The order of a matrix product depends on the batch. In float64, that is lost in the last
            # rounding, so equal rows stay tied.
            x = x if self.training else to_float64(x)
            hidden = F.linear((x - self.center) * self.scale, self.input_weight.to(x), self.input_bias.to(x))
            # ONNX Runtime has no GELU in float64.
            hidden = F.gelu(hidden.float() if torch.onnx.is_in_onnx_export() else hidden).to(x)
            correction = hidden @ self.output_weight.to(x) + self.class_bias[evidence.probs.argmax(1)]
        return log_risk(evidence) + correction.float()

    def _prepare_fold(self, evidence: Evidence, targets: Targets) -> Evidence:
        held, labels, units, generator = targets.held_out, targets.labels, targets.units, targets.generator
        x, kept = vectors(evidence, None), slice(held, held + self.memory)
        width = 0 if evidence.features is None else x.shape[1]
        self._facts = HeadFacts(features=width)
        if labels is not None and self.memory:
            self.neighbors.remember(x[kept], labels[kept], generator)
        else:
            self.neighbors = Neighbors().to(x.device)
        inputs = self._encode(evidence, (units, units[kept]))

        spread, self.center = torch.std_mean(inputs[held:], 0, correction=0)
        self.scale = inverse_spread(spread, self.center)
        # Each statistic gets unit variance, and so do all features together, or they would drown the rest.
        statistics = inputs.shape[1] - width
        self.scale[statistics:] /= width**0.5
        weight = _normal(self.hidden, inputs.shape[1], generator)
        self.input_weight = nn.Parameter(weight.to(inputs) / statistics**0.5)
        self.input_bias = nn.Parameter(inputs.new_zeros(self.hidden))
        self.output_weight = nn.Parameter(inputs.new_zeros(self.hidden))
        self.class_bias = nn.Parameter(inputs.new_zeros(evidence.probs.shape[1]))
        return Encoded.of(evidence, inputs)

    def _encode(self, evidence: Evidence, units: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """The network's inputs [B, …], the features last. Nothing here is trained."""
        width = self._facts.features if self._facts else 0
        x = vectors(evidence, width)
        columns = [log_risk(evidence).clamp(min=LOG_FLOOR), evidence.mask.sum(1).float().log1p()]
        columns.append(by_class_rows(_statistics, evidence.logits, evidence.probs))
        if len(self.neighbors.points):
            columns.append(self.neighbors(x, finite_logits(evidence.logits), evidence.mask, units))
        if width:
            columns.append(x)
        return torch.column_stack([column.float() for column in columns])


def _normal(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    return torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu")


def _statistics(logits: Tensor, probs: Tensor) -> Tensor:
    """A few numbers for each row, [B, S], that are finite also for masked classes."""
    logits, probs = finite_logits(to_float64(logits)), to_float64(probs)
    top, mean = logits.amax(1), logits.mean(1)
    leading = probs.topk(min(_RANKS, probs.shape[1])).values.log().clamp(min=LOG_FLOOR)
    spread = (logits - mean[:, None]).square().mean(1).sqrt()
    return torch.column_stack([leading, entropy_terms(probs).sum(1), top, mean - top, spread])

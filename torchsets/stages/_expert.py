"""What labelled vectors say about the class of a new one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets._parts.fitted import Facts, Fitted

TERMS = 3

_SHRINKAGE = 0.1
_WIDEST, _KERNEL_WIDTH = 2048, 256
_SHARPNESS = 8
_CHUNK = 4096


class Scaler(Fitted[Facts]):
    """Makes vectors [B, D] comparable: standardised, of at most 2048 entries, and just short of length 1.

    Features are first brought to their signed square root, which keeps a few large ones from deciding.
    """

    _sized_by_data = True
    center: Tensor
    scale: Tensor

    def __init__(self, is_features: bool) -> None:
        super().__init__()
        self.is_features = is_features
        self.register_buffer("center", unfitted())
        self.register_buffer("scale", unfitted())

    def fit(self, x: Tensor) -> None:
        spread, center = torch.std_mean(self._rooted(x.float()), 0, correction=0)
        typical = spread.square().mean().sqrt().clamp(min=1e-20)
        self.center = center * self.is_features
        self.scale = 1 / (spread + 0.01 * typical if self.is_features else typical.expand_as(spread))
        if len(center) > _WIDEST:  # With random signs, sums of columns keep distances about as they are.
            signs = (
                torch.randint(2, center.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2
                - 1
            )
            self.scale = self.scale * signs.to(center)

    def forward(self, x: Tensor) -> Tensor:
        x = (self._rooted(x) - cast_to(self.center, x)) * cast_to(self.scale, x)
        if x.shape[1] > _WIDEST:
            x = F.pad(x, (0, -x.shape[1] % _WIDEST)).unflatten(1, (-1, _WIDEST)).sum(1)
        return _on_sphere(x)[:, :-1]

    def _rooted(self, x: Tensor) -> Tensor:
        return x.sign() * x.abs().sqrt() if self.is_features else x


class Expert(Fitted[Facts]):
    """Three scores for each class, in the space where the covariance within the classes is the identity.

    The first is linear discriminant analysis, with that covariance shrunk by 0.1 towards a multiple of the
    identity. The others are log mean exp(β·cosine) over the class's remembered rows, for β = 8 and 24, in
    the 256 directions in which the classes differ most.

    Attributes:
        center: [D].
        weight, bias: [D, N] and [N], of the discriminants.
        projection: [D, W].
        points, labels: [M, W + 1] of length 1, and [M].
        counts: [N], of `labels`, and at least 1.
    """

    _sized_by_data = True
    center: Tensor
    weight: Tensor
    bias: Tensor
    projection: Tensor
    points: Tensor
    labels: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("center", "weight", "bias", "projection", "points", "labels", "counts"):
            self.register_buffer(name, unfitted())

    def fit(self, x: Tensor, labels: Tensor, rows: Tensor, classes: int, memory: int) -> None:
        """On those `rows` of the scaled vectors `x` [n, D] and their classes [n]. Remember up to `memory`."""
        sums, products = x.new_zeros(classes, x.shape[1]), x.new_zeros(x.shape[1], x.shape[1])
        self.center = sum(x[part].sum(0) for part in rows.split(_CHUNK)) / x.new_tensor(len(rows))
        for part in rows.split(_CHUNK):
            chunk = x[part] - self.center
            sums.index_add_(0, labels[part], chunk)
            products.addmm_(chunk.T, chunk)
        means = sums / labels[rows].bincount(minlength=classes).clamp(min=1)[:, None]
        between = means.T @ sums / len(rows)
        within = products / len(rows) - between
        level = (_SHRINKAGE * within.trace() + 1e-3 * between.trace()) / len(within) + 1e-12
        identity = torch.eye(len(within), device="cpu").to(x)
        root = torch.linalg.cholesky((1 - _SHRINKAGE) * within + level * identity)
        whiten = torch.linalg.solve_triangular(root, identity, upper=False).T
        means = means @ whiten
        self.weight, self.bias = whiten @ means.T, -means.square().sum(1) / 2
        if len(whiten) > _KERNEL_WIDTH:
            whiten = whiten @ torch.linalg.eigh(whiten.T @ products @ whiten)[1][:, -_KERNEL_WIDTH:]
        self.projection = whiten.contiguous()
        kept = rows[_rank_in_class(labels[rows]).argsort(stable=True)[:memory]]
        self.points = torch.cat([_on_sphere((x[part] - self.center) @ whiten) for part in kept.split(_CHUNK)])
        self.labels, self.counts = labels[kept], labels[kept].bincount(minlength=classes).clamp(min=1)

    def forward(self, x: Tensor) -> Tensor:
        """[B, N, 3], in the dtype of the scaled vectors `x` [B, D]."""
        x = x - cast_to(self.center, x)
        terms = [x @ cast_to(self.weight, x) + cast_to(self.bias, x)]
        cosines = cast_to(self.points, x) @ _on_sphere(x @ cast_to(self.projection, x)).T
        soft = ((cosines - 1) * _SHARPNESS).exp()
        labels = on_device_of(self.labels, x)[:, None].expand_as(soft)
        for kernel in (soft, soft * soft * soft):
            sums = x.new_zeros(self.counts.shape[0], x.shape[0]).scatter_add(0, labels, kernel)
            terms.append((sums.T / cast_to(self.counts, x) + 1e-24).log())
        return torch.stack(terms, 2)


def _on_sphere(x: Tensor) -> Tensor:
    """Length 1, with one more entry, which keeps the length of a vector of few entries from being lost."""
    x = torch.cat([x, torch.full_like(x[:, :1], 2)], 1)
    return x / x.square().sum(1, keepdim=True).sqrt()


def _rank_in_class(labels: Tensor) -> Tensor:
    """How many earlier rows have the same label, [n]. A full memory drops rows of the largest classes."""
    ranked, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ranked, ranked)
    return torch.empty_like(ranks).scatter(0, order, ranks)

"""The SELE loss of Franc and Průša (2019), without forming all pairs of rows, and its trainer.

Each of `step`, `hinge` and `logistic` takes scores s [n] and weights w [n], and returns three sums [n] for
its function φ. At row i they are Σ_j φ(s_j − s_i), Σ_j φ'(s_j − s_i) and Σ_j w_j·φ'(s_i − s_j).
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from torchsets._core import checks, intervals
from torchsets._core.arithmetic import group_sums, to_float64
from torchsets._core.draws import shuffled
from torchsets._core.errors import warn
from torchsets._core.grouping import as_units, first_of_each_unit, number_units
from torchsets._core.modules import all_or_nothing, is_trainable, training
from torchsets._core.progress import bar
from torchsets._parts.record import TrainingRecord
from torchsets.metrics import aurc
from torchsets.selection._head import Evidence, Head, Targets, log_risk

Sums = tuple[Tensor, Tensor, Tensor]

_CELLS_PER_UNIT = 128
_FLAT_BEYOND = 40


def _in_rising_order(sums: Callable[[Tensor, Tensor], Sums]) -> Callable[[Tensor, Tensor], Sums]:
    @functools.wraps(sums)
    def in_any_order(s: Tensor, w: Tensor) -> Sums:
        # On a CPU, integers sort twice as fast. A float's bits order alike once the negative ones are turned.
        bits = s.view(torch.int64 if s.dtype == torch.float64 else torch.int32)
        order = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits).argsort()
        first, second, third = (torch.empty_like(s).scatter_(0, order, x) for x in sums(s[order], w[order]))
        return first, second, third

    return in_any_order


@_in_rising_order
def step(s: Tensor, w: Tensor) -> Sums:
    return (len(s) - torch.searchsorted(s, s)).to(s), torch.zeros_like(s), torch.zeros_like(s)


@_in_rising_order
def hinge(s: Tensor, w: Tensor) -> Sums:
    # The first row that counts for each row. The minimum is for scores so large that s − 1 equals s.
    first = torch.searchsorted(s, (s - 1).minimum(s.nextafter(s.new_tensor(-torch.inf))), right=True)
    count = (len(s) - first).to(s)
    values = _distances_above(s)[first] + count * (1 + (s[first] - s))
    return values, count, torch.zeros_like(s).index_add_(0, first, w).cumsum(0)


def logistic(s: Tensor, w: Tensor) -> Sums:
    """Use a grid where it needs few enough cells, and otherwise a series, which works for any spread."""
    cells = float(s.max() - s.min()) * _CELLS_PER_UNIT
    return _on_grid(s, w, int(cells) + 2) if len(s) > 64 and cells < max(2**16, len(s)) else _by_series(s, w)


def _on_grid(s: Tensor, w: Tensor, cells: int) -> Sums:
    """Divide each row between its two cells, convolve with φ or φ', and interpolate back.

    Each of the two linear steps is off by at most h²/8 times a second derivative, or 2e-6 for h = 1/128.
    """
    place = (s - s.min()) * _CELLS_PER_UNIT
    cell = place.long()
    upper = place.frac_()

    def spread(total: Tensor, uppers: Tensor) -> Tensor:
        moved = group_sums(uppers, cell, cells)
        return total - moved + moved.roll(1)

    counts = spread(cell.bincount(minlength=cells), upper)
    weights = spread(group_sums(w, cell, cells), w * upper)
    size = 2 ** (2 * cells - 1).bit_length()
    t = torch.arange(-size // 2, size // 2, device=s.device).roll(size // 2).to(s) / _CELLS_PER_UNIT
    kernels = torch.stack([-F.logsigmoid(t), (-t).sigmoid(), t.sigmoid()])
    spectra = torch.fft.rfft(torch.stack([counts, counts, weights]), size) * torch.fft.rfft(kernels)
    grids = torch.fft.irfft(spectra)
    first, second, third = (
        grid.index_select(0, cell).lerp_(grid[1:].index_select(0, cell), upper) for grid in grids
    )
    return first, second, third


@_in_rising_order
def _by_series(s: Tensor, w: Tensor) -> Sums:
    """With x = exp(−|t|), φ(t) = max(t, 0) + log(1 + x), and φ' is x/(1 + x) or one minus that.

    Both are alternating series in x, and a sum of x^k over the rows on one side is a running sum.
    """
    # Beyond a gap of 40, x is negligible. Closing such gaps keeps the exponents small enough to be precise.
    near = F.pad(s.diff().clamp(max=_FLAT_BEYOND).cumsum(0), (1, 0))
    places = torch.stack([near, near, -near.flip(0), -near.flip(0)])
    logs = torch.stack([torch.ones_like(w), w, torch.ones_like(w), w.flip(0)]).log()
    # Counts and weights below each row, then above it, each row itself included.
    logarithms, fractions = torch.zeros_like(places), torch.zeros_like(places)
    for k, factor in enumerate(_alternating(20 if len(s) <= 64 else 8), 1):
        powers = torch.add(logs, places, alpha=k).logcumsumexp(1).sub_(places, alpha=k).exp_()
        logarithms.add_(powers, alpha=factor / k)
        fractions.add_(powers, alpha=factor)
    below, weight_below, (above, weight_above) = *fractions[:2], fractions[2:].flip(1)
    own = torch.arange(len(s), 0, -1, device=s.device)
    values = _distances_above(s) + logarithms[0] + logarithms[2].flip(0) - s.new_tensor(2).log()
    return values, below + own - above - 0.5, w.cumsum(0) - weight_below + weight_above - w / 2


def _distances_above(s: Tensor) -> Tensor:
    """Σ_j max(s_j − s_i, 0) for rising scores, as a sum of gaps, in which nothing cancels."""
    crossings = s.diff().flip(0) * torch.arange(1, len(s), device=s.device)
    return F.pad(crossings.cumsum(0).flip(0), (0, 1))


def _alternating(terms: int) -> list[float]:
    """Factors c_k with Σ c_k·a_k = a_1 − a_2 + … to a relative 2/5.8^terms, for a_k = x^k or x^k/k.

    They are the weights of Cohen, Rodriguez Villegas and Zagier for speeding up alternating series.
    """
    total = ((3 + 8**0.5) ** terms + (3 - 8**0.5) ** terms) / 2
    coefficient, rest, factors = 1.0, total, []
    for k in range(terms):
        rest -= coefficient
        factors.append((-1) ** k * rest / total)
        coefficient *= (terms + k) * (terms - k) / ((k + 0.5) * (k + 1))
    return factors


_SURROGATES = {"logistic": logistic, "hinge": hinge, "step": step}


def sele_loss(uncertainty: Any, losses: Any, surrogate: str = "logistic") -> Tensor:
    """The SELE loss, (1/n²)·Σ_i Σ_j losses_i·φ(s_j − s_i), with the diagonal included.

    It is small when the rows with a loss are the most uncertain. It takes O(n) memory, and has no second
    derivative. "hinge" and "step" are exact. For "logistic", the value and the gradient are within a relative
    1e-4 of the double sum.

    Args:
        uncertainty: the uncertainties s, [n].
        losses: the loss of each row, [n], none negative.
        surrogate: φ(t) is log(1 + e^t) for "logistic", and max(0, 1 + t) for "hinge". Both stand in for
            "step", which is 1(t ≥ 0) and has no gradient.

    Examples:
        >>> ts.sele_loss([0.1, 0.9], [0, 1], "step"), ts.sele_loss([0.9, 0.1], [0, 1], "step")
        (tensor(0.2500, dtype=torch.float64), tensor(0.5000, dtype=torch.float64))
    """
    if surrogate not in _SURROGATES:
        raise ValueError(f"surrogate must be one of {list(_SURROGATES)}, got {surrogate!r}")
    s = checks.finite("uncertainty", checks.uncertainty(uncertainty))
    losses = checks.non_negative("losses", losses, s).to(s)
    checks.some_rows("uncertainty", len(s))
    return _Sele.apply(s.detach() if surrogate == "step" else s, losses, _SURROGATES[surrogate])


class _Sele(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, losses: Tensor, sums: Any) -> Tensor:
        weights, pairs = to_float64(losses), len(s) ** 2
        values, pushed_up, pushed_down = sums(to_float64(s), weights)
        ctx.save_for_backward(((pushed_down - weights * pushed_up) / pairs).to(s), (values / pairs).to(s))
        return (weights @ values / pairs).to(s)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None]:
        by_score, by_loss = ctx.saved_tensors
        return outer * by_score, outer * by_loss, None


_MORE_FOLDS = 4


@dataclass(frozen=True)
class SeleResult:
    """The result of training a head, and its comparison with the plug-in risk.

    Attributes:
        history: the validation rows' AURC before training and after each epoch, with the chosen decay.
        beat_baseline: whether `cross_aurc` is below `cross_baseline_aurc` by more than twice
            `standard_error`. If not, use the plug-in risk.
        aurc: the validation rows' AURC with the weights that the head now has, the best in `history`.
        baseline_aurc: the validation rows' AURC with the plug-in risk.
        standard_error: the bootstrap standard error of `cross_aurc` − `cross_baseline_aurc`.
        weight_decay: the weight decay that was chosen.
        rows: how many rows were given, for training and validation together.
        cross_aurc: the AURC of all rows, each ranked by a head that was not trained on its fold.
        cross_baseline_aurc: the AURC of all rows with the plug-in risk.
        folds: the number of folds.

    Examples:
        >>> probs = torch.randn(300, 3).softmax(1)
        >>> evidence = ts.Evidence(probs.log(), probs, probs > 0.3, 1 - probs.amax(1))
        >>> ts.SeleTrainer(epochs=5).fit(ts.heads.Linear(), evidence, evidence.risk).beat_baseline
        False
    """

    history: tuple[float, ...]
    beat_baseline: bool
    aurc: float
    baseline_aurc: float
    standard_error: float
    weight_decay: float
    rows: int
    cross_aurc: float = math.nan
    cross_baseline_aurc: float = math.nan
    folds: int = 1


@dataclass(frozen=True, kw_only=True)
class SeleTrainer:
    """Trains a head by AdamW on the SELE loss. Validation rows choose the epoch and the weight decay.

    To judge the head on every row, copies of it are then trained with those choices, each without one fold.

    Attributes:
        epochs: the most passes over the training rows, for each weight decay.
        patience: training stops after this many epochs without a better validation AURC.
        batch_size: the most rows in one step.
        lr: the learning rate.
        weight_decay: one value, or several to choose from.
        validation: the fraction of the rows that is held out for those choices.
        objective: a function from uncertainties [B] and losses [B] to the scalar to minimise.
        seed: fixes the result on one device. The global generator is left as it was.
        progress: whether to show a progress bar.

    Examples:
        >>> probs, losses = torch.randn(300, 3).softmax(1), torch.rand(300)
        >>> evidence = ts.Evidence(probs.log(), probs, probs > 0.3, 1 - probs.amax(1))
        >>> ts.SeleTrainer(epochs=5).fit(ts.heads.Linear(), evidence, losses).rows
        300
    """

    epochs: int = 100
    patience: int = 8
    batch_size: int = 256
    lr: float = 3e-3
    weight_decay: float | Sequence[float] = (0.01, 0.3, 3.0)
    validation: float = 0.2
    objective: Callable[[Tensor, Tensor], Tensor] = sele_loss
    seed: int = 0
    progress: bool = True

    def __post_init__(self) -> None:
        for name, low in {"epochs": 1, "patience": 1, "batch_size": 2, "seed": 0}.items():
            checks.integer(name, getattr(self, name), low)
        checks.number("lr", self.lr, 0, ends="()")
        if not self._decays():
            raise ValueError("weight_decay is empty; give one number or several")
        checks.number("validation", self.validation, 0, 1, "()")
        if not callable(self.objective):
            raise TypeError(f"objective must be a function such as sele_loss, got {self.objective!r}")
        checks.flag("progress", self.progress)

    def fit(
        self, head: nn.Module, evidence: Evidence, losses: Any, *, labels: Any = None, units: Any = None
    ) -> SeleResult:
        """Train a head in place, so that it ranks the rows by their losses.

        The head ends in eval mode with the weights of its best epoch, which may be those it started with.

        Args:
            head: a module from `Evidence` to uncertainties [B], with parameters to train.
            evidence: the n rows. Training runs on their device.
            losses: the loss of each row's set, [n].
            labels: the true classes, [n]. `Residual` does much better with them.
            units: an id for each row, [n]. Rows with the same id stay together, in training or in validation.
        """
        if not is_trainable(checks.module("head", head, "heads.Residual()")):
            raise ValueError(f"head has no parameter to train; use {type(head).__name__} as it is")
        if not isinstance(evidence, Evidence):
            raise TypeError(f"evidence must be an Evidence, got {type(evidence).__name__}")
        losses = checks.non_negative("losses", losses, evidence.risk).detach()
        labels = None if labels is None else checks.labels(labels, evidence.probs)
        device = evidence.risk.device
        with training(device, self.seed), all_or_nothing(head):
            generator = torch.Generator().manual_seed(self.seed)
            units = torch.arange(len(losses), device="cpu") if units is None else as_units(units, losses)
            order, ends = self._split(units.cpu(), generator)
            order, targets = order.to(device), Targets(0, losses, labels, units.to(device), generator)
            head.to(device)
            with torch.no_grad():
                evidence = (
                    head._add_cross_fitted(evidence, targets) if isinstance(head, Head) else evidence
                )[order]
            targets = targets.reordered(order, held_out=ends[0])
            evidence, losses = _prepared(head, evidence, targets), targets.losses
            held, plug_in = slice(ends[0]), log_risk(evidence)
            _uncertainty(head, evidence[held])  # A lazy module creates its weights in its first call.
            untrained = copy.deepcopy(head)
            history, decay = self._best_run(head, evidence, targets)
            own = [_uncertainty(head, evidence[held])]
            for fold in itertools.pairwise(ends):
                epochs = history.index(min(history))
                own.append(self._left_out(copy.deepcopy(untrained), evidence, targets, fold, decay, epochs))
            # Each head has a scale of its own, so a row counts by its rank within its fold.
            ranks = [torch.cat(list(map(_ranks, x))) for x in (own, plug_in.tensor_split(ends[:-1]))]
            area, baseline = (float(aurc(x, losses)) for x in ranks)
            error = _standard_error(ranks[0], ranks[1], losses, targets.units)
            won = len(history) > 1 and area < baseline - 2 * error
            validated = min(history), float(aurc(plug_in[held], losses[held]))
            result = SeleResult(
                tuple(history), won, *validated, error, decay, len(losses), area, baseline, len(ends)
            )
            if isinstance(head, Head):
                note_result(head._record, head, result)
        return result

    def _decays(self) -> list[float]:
        decays = self.weight_decay if isinstance(self.weight_decay, Sequence) else [self.weight_decay]
        return [checks.number("weight_decay", decay, 0) for decay in decays]

    def _split(self, units: Tensor, generator: torch.Generator) -> tuple[Tensor, list[int]]:
        """A random order [n] of the rows, unit by unit, and where each fold ends. The first validates."""
        unit_of_row, first = number_units(units)
        place = shuffled(len(first), generator)[unit_of_row]
        held = max(1, round(self.validation * len(first)))
        if len(first) - held < 2:
            raise ValueError(
                f"the head has {len(first)} independent rows, too few to train and validate; give more"
            )
        more = min(_MORE_FOLDS, max(1, round(len(first) / held) - 1), len(first) - held)
        ends = [held + (len(first) - held) * fold // more for fold in range(more + 1)]
        return place.argsort(stable=True), [int((place < end).sum()) for end in ends]

    def _best_run(self, head: nn.Module, evidence: Evidence, targets: Targets) -> tuple[list[float], float]:
        """Validate on the held rows, and train on the rest. Returns the best history and its decay."""
        held, losses = targets.held_out, targets.losses

        def validate() -> float:
            return float(aurc(_uncertainty(head, evidence[:held]), losses[:held]))

        start, decays = validate(), self._decays()
        if losses[held:].min() == losses[held:].max():
            warn(
                f"the head's {len(losses) - held} training rows all have the loss {losses[held]:g}, as when "
                "there are no errors, so it was not trained and the baseline is kept; give more rows"
            )
            return [start], decays[0]
        first = best = copy.deepcopy(head.state_dict())
        lowest, runs = start, []
        for decay in decays:
            head.load_state_dict(first)
            history = [start]
            for epoch in self._epochs(head, evidence, targets, decay, self.epochs):
                history.append(validate())
                if history[-1] < lowest:
                    lowest, best = history[-1], copy.deepcopy(head.state_dict())
                if epoch - history.index(min(history)) >= self.patience:
                    break
            runs.append((history, decay))
        head.load_state_dict(best)
        head.zero_grad()
        return min(runs, key=lambda run: min(run[0]))

    def _left_out(
        self,
        head: nn.Module,
        evidence: Evidence,
        targets: Targets,
        fold: tuple[int, int],
        decay: float,
        epochs: int,
    ) -> Tensor:
        """The uncertainties of the rows from the fold's start to its end, after training on all others."""
        rows = torch.arange(len(evidence), device=evidence.risk.device).roll(-fold[0])
        targets = targets.reordered(rows, held_out=fold[1] - fold[0])
        with torch.no_grad():
            evidence = evidence[rows]
        evidence = _prepared(head, evidence, targets)
        list(self._epochs(head, evidence, targets, decay, epochs))
        return _uncertainty(head, evidence[: targets.held_out])

    def _epochs(
        self, head: nn.Module, evidence: Evidence, targets: Targets, decay: float, epochs: int
    ) -> Iterator[int]:
        """Train on the rows that are not held, and yield the number of each epoch after it."""
        losses, count = targets.losses, len(evidence) - targets.held_out
        optimizer = torch.optim.AdamW(head.parameters(), lr=self.lr, weight_decay=decay)
        for epoch in bar(range(1, epochs + 1), f"head, decay {decay:g}", self.progress):
            head.train()
            order = targets.held_out + shuffled(count, targets.generator).to(losses.device)
            for rows in order.tensor_split(-(-count // self.batch_size)):
                optimizer.zero_grad()
                s = checks.uncertainty(head(evidence[rows]), len(rows))
                self.objective(s, losses[rows].to(s)).backward()
                optimizer.step()
            yield epoch


def note_result(record: TrainingRecord, head: nn.Module, result: SeleResult) -> None:
    record.note(
        head, result.rows, result.beat_baseline, result.cross_aurc, result.cross_baseline_aurc, result.folds
    )


def _prepared(head: nn.Module, evidence: Evidence, targets: Targets) -> Evidence:
    return head._prepare_fold(evidence, targets) if isinstance(head, Head) else evidence


@torch.no_grad()
def _uncertainty(head: nn.Module, evidence: Evidence) -> Tensor:
    return checks.uncertainty(head.eval()(evidence), len(evidence))


def _ranks(s: Tensor) -> Tensor:
    """The fraction [n] of the uncertainties that are below each, with its ties counted by half."""
    ranked, s = s.sort().values, s.contiguous()
    return (torch.searchsorted(ranked, s) + torch.searchsorted(ranked, s, right=True)) / (2 * len(s))


def _standard_error(one: Tensor, other: Tensor, losses: Tensor, units: Tensor) -> float:
    """The standard error of the difference in AURC of two uncertainties [n], from one row of each unit."""
    rows = first_of_each_unit(units, torch.arange(len(units), device="cpu"))
    one, other, losses = one[rows], other[rows], losses[rows]
    return intervals.standard_error(lambda r: aurc(one[r], losses[r]) - aurc(other[r], losses[r]), len(rows))

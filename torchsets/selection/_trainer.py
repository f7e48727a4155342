"""Train a head by the SELE loss, and judge it against the plug-in risk."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torchsets._core import checks
from torchsets._core.errors import warn
from torchsets._core.modules import all_or_nothing, is_trainable
from torchsets._core.units import as_units, number_units
from torchsets.metrics import aurc
from torchsets.selection._evidence import Evidence
from torchsets.selection._head import log_risk, prepared, record_of
from torchsets.selection._sele import sele_loss

_RESAMPLES = 100


@dataclass(frozen=True)
class SeleResult:
    """What training a head came to. Every AURC is measured on the validation rows.

    Attributes:
        history: the AURC before training and after each epoch, with the chosen weight decay.
        beat_baseline: whether the head's AURC is below the plug-in risk's by more than twice
            `standard_error`. If not, use the plug-in risk.
        aurc: of the weights that the head now has, the best in `history`.
        baseline_aurc: of the plug-in risk.
        standard_error: of the difference between those two, by the bootstrap.
        weight_decay: the one that was chosen.
        rows: how many rows were given, for training and validation together.

    Example:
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


@dataclass(frozen=True, kw_only=True)
class SeleTrainer:
    """AdamW on the SELE loss of mini-batches. Validation rows choose the epoch and the weight decay.

    Attributes:
        epochs: the most passes over the training rows, for each weight decay.
        patience: stop after this many epochs without a better validation AURC.
        weight_decay: one value, or several to choose from.
        validation: the fraction of the rows kept for those choices.
        objective: from uncertainties [B] and losses [B] to the scalar to minimise.
        seed: fixes the result on one device. The global generator is left as it was.

    Example:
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
        """Train `head` in place, on the device of `evidence`, to rank its rows by their `losses` [n].

        The head ends in eval mode with the weights of its best epoch, which may be those it started with.
        `Residual` does much better with the true classes in `labels` [n]. Rows with one value in `units` [n]
        are kept together, in training or in validation.
        """
        if not is_trainable(checks.module("head", head, "heads.Residual()")):
            raise ValueError(f"head has no parameter to train; use {type(head).__name__} as it is")
        if not isinstance(evidence, Evidence):
            raise TypeError(f"evidence must be an Evidence, got {type(evidence).__name__}")
        losses = checks.non_negative("losses", losses, evidence.risk).detach()
        labels = None if labels is None else checks.labels(labels, evidence.probs)
        device = evidence.risk.device
        with _training_context(device, self.seed), all_or_nothing(head):
            generator = torch.Generator().manual_seed(self.seed)
            units = torch.arange(len(losses)) if units is None else as_units(units, losses).cpu()
            order, held = self._split(units, generator)
            order, units = order.to(device), units[order].to(device)
            with torch.no_grad():
                evidence, losses = evidence[order], losses[order]
            head.to(device)
            evidence = prepared(
                head, evidence, held, None if labels is None else labels[order], units, generator
            )
            history, decay = self._best_run(head, evidence, losses, held, generator)
            own, plug_in = _uncertainty(head, evidence[:held]), log_risk(evidence[:held])
            baseline, error = (
                float(aurc(plug_in, losses[:held])),
                _standard_error(own, plug_in, losses[:held], generator),
            )
            won = len(history) > 1 and min(history) < baseline - 2 * error
            result = SeleResult(tuple(history), won, min(history), baseline, error, decay, len(losses))
            if (record := record_of(head)) is not None:
                record.note(head, result.rows, won, result.aurc, baseline)
        return result

    def _decays(self) -> list[float]:
        decays = self.weight_decay if isinstance(self.weight_decay, Sequence) else [self.weight_decay]
        return [checks.number("weight_decay", decay, 0) for decay in decays]

    def _split(self, units: Tensor, generator: torch.Generator) -> tuple[Tensor, int]:
        """A random order [n] of the rows, unit by unit, and how many of the first are for validation."""
        unit_of_row, first = number_units(units)
        place = torch.randperm(len(first), generator=generator)[unit_of_row]
        held = max(1, round(self.validation * len(first)))
        if len(first) - held < 2:
            raise ValueError(
                f"the head has {len(first)} independent rows, too few to train and validate; give more"
            )
        return place.argsort(stable=True), int((place < held).sum())

    def _best_run(
        self, head: nn.Module, evidence: Evidence, losses: Tensor, held: int, generator: torch.Generator
    ) -> tuple[list[float], float]:
        """Validate on the first `held` rows and train on the rest. Returns the best history and its decay."""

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
        batches, lowest, runs = -(-(len(losses) - held) // self.batch_size), start, []
        for decay in decays:
            head.load_state_dict(first)
            optimizer = torch.optim.AdamW(head.parameters(), lr=self.lr, weight_decay=decay)
            history = [start]
            for epoch in tqdm(
                range(1, self.epochs + 1), f"head, decay {decay:g}", leave=False, disable=not self.progress
            ):
                head.train()
                order = held + torch.randperm(len(losses) - held, generator=generator).to(losses.device)
                for rows in order.tensor_split(batches):
                    optimizer.zero_grad()
                    s = checks.uncertainty(head(evidence[rows]), len(rows))
                    self.objective(s, losses[rows].to(s)).backward()
                    optimizer.step()
                history.append(validate())
                if history[-1] < lowest:
                    lowest, best = history[-1], copy.deepcopy(head.state_dict())
                if epoch - history.index(min(history)) >= self.patience:
                    break
            runs.append((history, decay))
        head.load_state_dict(best)
        head.zero_grad()
        return min(runs, key=lambda run: min(run[0]))


@torch.no_grad()
def _uncertainty(head: nn.Module, evidence: Evidence) -> Tensor:
    return checks.uncertainty(head.eval()(evidence), len(evidence))


def _standard_error(one: Tensor, other: Tensor, losses: Tensor, generator: torch.Generator) -> float:
    """Of the difference between the AURCs of two uncertainties [n], over resamples of the rows."""
    draws = (torch.randint(len(losses), losses.shape, generator=generator) for _ in range(_RESAMPLES))
    return float(torch.stack([aurc(one[r], losses[r]) - aurc(other[r], losses[r]) for r in draws]).std())


@contextmanager
def _training_context(device: torch.device, seed: int) -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller set. A head's own dropout is seeded too."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(gpus),
    ):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield

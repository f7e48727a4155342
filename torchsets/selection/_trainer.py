"""Train a head by the SELE loss, and judge it against the plug-in risk."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torchsets import _checks
from torchsets._modules import all_or_nothing, is_trainable
from torchsets.metrics import aurc
from torchsets.selection._evidence import Evidence
from torchsets.selection._head import Head, log_risk
from torchsets.selection._sele import sele_loss


@dataclass(frozen=True)
class SeleResult:
    """What training a head came to. Every AURC is measured on the validation rows.

    Attributes:
        history: the AURC before training and after each epoch.
        beat_baseline: whether the head's AURC is below the plug-in risk's. If not, use the plug-in risk.
        aurc: of the weights that the head now has, the best in `history`.
        baseline_aurc: of the plug-in risk.
        rows: how many rows were given, for training and validation together.
    """

    history: tuple[float, ...]
    beat_baseline: bool
    aurc: float
    baseline_aurc: float
    rows: int


@dataclass(frozen=True, kw_only=True)
class SeleTrainer:
    """AdamW on the logistic SELE loss of mini-batches, stopped early on validation rows.

    Attributes:
        epochs: the most passes over the training rows.
        patience: stop after this many epochs without a better validation AURC.
        validation: the share of the rows kept for that.
        seed: fixes the result on one device. The global generator is left as it was.
    """

    epochs: int = 100
    patience: int = 10
    batch_size: int = 256
    lr: float = 3e-3
    weight_decay: float = 0.1
    validation: float = 0.2
    seed: int = 0
    progress: bool = True

    def __post_init__(self) -> None:
        for name, low in {"epochs": 1, "patience": 1, "batch_size": 2, "seed": 0}.items():
            _checks.integer(name, getattr(self, name), low)
        _checks.number("lr", self.lr, 0, ends="()")
        _checks.number("weight_decay", self.weight_decay, 0)
        _checks.number("validation", self.validation, 0, 1, "()")
        _checks.flag("progress", self.progress)

    def fit(self, head: nn.Module, evidence: Evidence, losses: Any) -> SeleResult:
        """Train `head` in place, on the device of `evidence`, to rank its rows by their `losses` [n].

        The head ends in eval mode with the weights of its best epoch, which may be those it started with.
        """
        if not is_trainable(_checks.module("head", head, "heads.Residual()")):
            raise ValueError(f"head has no parameter to train; use {type(head).__name__} as it is")
        if not isinstance(evidence, Evidence):
            raise TypeError(f"evidence must be an Evidence, got {type(evidence).__name__}")
        losses = _checks.non_negative("losses", losses, evidence.risk).detach()
        held = max(1, round(self.validation * len(evidence)))
        if len(evidence) - held < 2:
            raise ValueError(f"the head has {len(evidence)} rows, too few to train and validate; give more")

        device = evidence.risk.device
        with _training_context(device, self.seed), all_or_nothing(head):
            generator = torch.Generator().manual_seed(self.seed)
            order = torch.randperm(len(evidence), generator=generator).to(device)
            evidence, losses = evidence[order]._map(Tensor.detach), losses[order]
            head.to(device)
            if isinstance(head, Head):
                head.prepare(evidence[held:], generator)
            history = self._train(head, evidence, losses, held, generator)
            baseline = float(aurc(log_risk(evidence[:held]), losses[:held]))
            beat_baseline = len(history) > 1 and min(history) < baseline
            result = SeleResult(tuple(history), beat_baseline, min(history), baseline, len(losses))
            if isinstance(head, Head):
                head._record.note(head, result.rows, beat_baseline, result.aurc, baseline)
        return result

    def _train(
        self, head: nn.Module, evidence: Evidence, losses: Tensor, held: int, generator: torch.Generator
    ) -> list[float]:
        """Validate on the first `held` rows and train on the rest. Returns the history."""

        @torch.no_grad()
        def validate() -> float:
            return float(aurc(_checks.uncertainty(head.eval()(evidence[:held]), held), losses[:held]))

        history = [validate()]
        if losses[held:].min() == losses[held:].max():
            warnings.warn(
                f"the head's {len(losses) - held} training rows all have the loss {losses[held]:g}, as when "
                "there are no errors, so it was not trained and the baseline is kept; give more rows",
                stacklevel=3,
            )
            return history
        best = copy.deepcopy(head.state_dict())
        optimizer = torch.optim.AdamW(head.parameters(), lr=self.lr, weight_decay=self.weight_decay)
        batches = -(-(len(losses) - held) // self.batch_size)
        for epoch in tqdm(range(1, self.epochs + 1), "head", leave=False, disable=not self.progress):
            head.train()
            order = held + torch.randperm(len(losses) - held, generator=generator).to(losses.device)
            for rows in order.tensor_split(batches):
                optimizer.zero_grad()
                sele_loss(head(evidence[rows]), losses[rows]).backward()
                optimizer.step()
            history.append(validate())
            best_epoch = history.index(min(history))
            if best_epoch == epoch:
                best = copy.deepcopy(head.state_dict())
            elif epoch - best_epoch >= self.patience:
                break
        head.load_state_dict(best)
        head.zero_grad()
        return history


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

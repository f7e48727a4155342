"""The threshold that decides which rows get an answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks, ranking
from torchsets._core.arithmetic import to_float64
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.devices import cast_to, unfitted
from torchsets._core.draws import next_draws, row_draws, shuffled
from torchsets._core.errors import NothingAcceptedWarning, RowError, TooFewRowsWarning, warn
from torchsets._core.grouping import Array
from torchsets._parts.fitted import Calibrated, ThresholdFacts, read_record
from torchsets._parts.part import digest
from torchsets.results._guarantee import Guarantee, percent, values_recur, with_confidence
from torchsets.results._prediction import Prediction
from torchsets.selection import _certificate
from torchsets.selection._certificate import NOTHING, Target, monotone_risk
from torchsets.selection._losses import Loss
from torchsets.storage import migrate
from torchsets.taxonomy._matching import listed
from torchsets.taxonomy._names import By, of_classes, parse_by
from torchsets.taxonomy._taxonomy import Taxonomy


@dataclass(frozen=True, kw_only=True)
class SelectorFacts(ThresholdFacts):
    """`tied` says that over 1% of the calibration rows had the uncertainty θ.

    `max_loss` is what the certificate took from the reward. `of_answers` says that a "top1" loss was that
    of the first class of each set, which is not always the most probable of all.

    With `by`, each of the `groups` has a cut of its own, and `tau` and `equivalent_cost` are None.
    """

    tau: float | None
    equivalent_cost: float | None
    groups: list[dict[str, Any]] | None = None
    tied: bool | None = None
    max_loss: float | None = None
    of_answers: bool = False


_LINES = 100
_POOLING = 10
"""With a certificate, one row in so many decides which groups are pooled."""


@dataclass(frozen=True)
class Classes:
    """What a classifier knows of its classes: how many, their names, and which can occur."""

    count: int
    names: Sequence[str] | None = None
    allowed: Sequence[int] | None = None


def fixed_count(by: By, risk: Any) -> int | None:
    """How many classes these settings are for, if they say."""
    if isinstance(by, Taxonomy | tuple):
        return len(by)
    return len(risk) if isinstance(risk, tuple) else None


def risk_setting(risk: Any, by: By) -> float | tuple[float, ...]:
    """`Selector(risk=…)`, checked."""
    if by is None or not np.ndim(risk):
        return checks.number("risk", risk, 0)
    risks = checks.frozen(checks.per_class("risk", risk))
    if isinstance(by, Taxonomy | tuple):
        risks_of_groups(risks, int(of_classes(by, len(by)).max()) + 1)
    return risks


def checked_predicted(predicted: Any, s: Tensor, count: int | None) -> Tensor:
    if predicted is None:
        raise TypeError("a selector with by= needs each row's predicted class, as predicted=probs.argmax(1)")
    found = checks.integers("predicted", predicted, len(s)).to(s.device)
    if len(found) and not 0 <= found.min() <= found.max() < (count or checks.MAX_CLASSES):
        raise ValueError(
            f"predicted must lie in 0..{(count or checks.MAX_CLASSES) - 1}, got {int(found.min())}.."
            f"{int(found.max())}; number the classes from 0"
        )
    return found


def risks_of_groups(risk: Any, groups: int) -> list[Any]:
    if isinstance(risk, tuple) and len(risk) != groups:
        raise ValueError(
            f"risk has {len(risk)} values, but by= makes {groups} groups; give one, or one for each"
        )
    return list(risk) if isinstance(risk, tuple) else [risk] * groups


def cuts(
    target: Target, by: By, risk: Any, min_rows: int | None, classes: Classes, *columns: Tensor
) -> tuple[Tensor, list[dict[str, Any]]]:
    """θ and τ [N + 1, 2], the last for any further class; and a record of each group.

    The `columns` [n] are the uncertainties, the losses and the predicted classes. Given the last, each
    group's rows are independent draws from that group, so the groups that have rows can divide δ.
    """
    s, losses, predicted = (x.cpu() for x in columns)
    group_of = of_classes(by, classes.count)
    count = int(group_of.max()) + 1
    risks, names = risks_of_groups(risk, count), _names(by, group_of, classes.names)
    pooled = torch.zeros(count + 1, dtype=torch.bool, device="cpu")
    if min_rows is not None:
        counts = group_of[predicted].bincount(minlength=count + 1)
        if target.delta is not None:
            # The rows of a pool that their own counts had formed would not be a sample of it.
            order = shuffled(len(s), target.seed)
            spent, rest = order.tensor_split([len(s) // _POOLING])
            counts = group_of[predicted[spent]].bincount(minlength=count + 1) * (_POOLING - 1)
            s, losses, predicted = s[rest], losses[rest], predicted[rest]
        pooled = counts < min_rows
    members = pooled[:count].nonzero()[:, 0].tolist()
    risks.append(None if risk is None else min([risks[group] for group in members] or risks))
    names.append(f"the pool of {listed([names[group] for group in members])}")
    group_of = group_of.masked_fill(pooled[group_of], count)

    group_of_row = group_of[predicted]
    sizes = group_of_row.bincount(minlength=count + 1)
    rows_of, tested = (
        group_of_row.argsort(stable=True).split(sizes.tolist()),
        max(1, int(sizes.count_nonzero())),
    )
    table, records = torch.tensor(NOTHING, dtype=torch.float64, device="cpu").repeat(count + 1, 1), []
    for group in (
        group_of[slice(None) if classes.allowed is None else list(classes.allowed)].unique().tolist()
    ):
        rows = rows_of[group]
        delta = None if target.delta is None else target.delta / (tested + (not len(rows)))
        own = replace(target, risk=risks[group], delta=delta, in_group=True)
        theta, tau = own.cut(s[rows], losses[rows]) if len(rows) else NOTHING
        table[group] = table.new_tensor([theta, tau])
        accepted = float((s[rows] < theta).sum() + tau * (s[rows] == theta).sum())
        more = None
        if not accepted and own.risk is not None and delta is not None:
            more = _certificate.rows_lacking(s[rows], losses[rows], own.risk, delta, own.max_loss)
        record = {
            "name": names[group],
            "classes": (group_of == group).nonzero()[:, 0].tolist(),
            "rows": len(rows),
            "risk": own.risk,
            "threshold": theta,
        }
        records.append(record | {"accept_rate": accepted / max(1, len(rows)), "more_rows": more})
    if idle := [record["name"] for record in records if not record["accept_rate"]]:
        warn(
            f"nothing will be accepted for {len(idle)} of the {len(records)} predicted classes or groups: "
            f"{listed(idle)}. The summary says what each lacks. Give more rows, pool small ones with "
            "min_rows, or use coarser groups, such as by=taxonomy",
            TooFewRowsWarning if len(idle) < len(records) else NothingAcceptedWarning,
        )
    return table[torch.cat([group_of, torch.tensor([count], device="cpu")])], records


def in_words(records: Sequence[dict[str, Any]], with_risk: bool) -> list[str]:
    """A line for each group, up to 100 of those with the most rows."""

    def line(record: dict[str, Any]) -> str:
        start = f"  {record['name']}: {record['rows']} rows, " + (
            f"risk {record['risk']:g}, " if with_risk else ""
        )
        if record["accept_rate"]:
            theta = (
                "any uncertainty"
                if record["threshold"] == math.inf
                else f"threshold {record['threshold']:.4g}"
            )
            return f"{start}{theta}, accepts {record['accept_rate']:.1%}"
        more = record["more_rows"]
        return f"{start}accepts nothing" + (
            "" if more is None else f"; needs at least {more} more labelled rows"
        )

    shown = sorted(sorted(range(len(records)), key=lambda index: -records[index]["rows"])[:_LINES])
    rest = [f"  {len(records) - _LINES} more are in selector.groups."] * (len(records) > _LINES)
    return [*(line(records[index]) for index in shown), *rest]


def _names(by: By, group_of: Tensor, names: Sequence[str] | None) -> list[str]:
    if isinstance(by, tuple):
        return [f"group {number}" for number in sorted(set(by))]
    if isinstance(by, Taxonomy):
        blocks = dict(zip(group_of.tolist(), (path[0] for path in by.paths), strict=True))
        return [str(blocks[group]) for group in range(len(blocks))]
    return list(names) if names else [f"class {label}" for label in range(len(group_of))]


_DELTA = 0.05


class Selector(Calibrated[SelectorFacts]):
    """Accept a row if its uncertainty s < θ, with probability τ if s = θ, and never above.

    Give exactly one of `cost`, `risk` and `accept_rate`. A risk is certified. The other targets are met on
    the calibration rows, and on new rows up to sampling error, on either side.

    Args:
        cost: what an abstention costs. Accept so that the mean of losses and such costs is least.
        risk: accept as many rows as possible while their mean loss is at most this. With `by`, it may list
            one for each group, in the order of their ids.
        accept_rate: accept this fraction of the rows, the most certain ones.
        delta: with probability 1 − δ, `risk` holds for the source of the calibration rows. It is 0.05 unless
            you say otherwise. None gives the plain threshold, which exceeds `risk` about half the time.
        max_loss: the largest loss that can occur. A certificate needs it unless every loss is 0 or 1. Within
            a `SetClassifier`, it comes from the reward if you leave it out.
        true_risk: declares that s is each row's expected loss. No losses are needed then, and with `cost`
            no calibration either, since θ = cost.
        randomized: draw the rows with s = θ. By default they go to the side that keeps the target: they
            are rejected for `risk` and accepted for `accept_rate`.
        seed: seeds those draws, and the rows that `delta` spends on candidates for θ.
        by: meets the target within each *predicted* "class", block of a taxonomy, or group by an id for each
            class. `delta` is for all at once. The methods then take `predicted=`, the top classes [B].
        min_rows: groups with fewer rows get one threshold, and the target holds for them together. With
            `delta`, a tenth of the rows estimates those counts, and sets no threshold.

    Examples:
        >>> selector = ts.Selector(accept_rate=0.5).calibrate([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1])
        >>> selector([0.15, 0.35])
        tensor([ True, False])
    """

    _settings = (
        "cost",
        "risk",
        "accept_rate",
        "delta",
        "max_loss",
        "true_risk",
        "randomized",
        "seed",
        "by",
        "min_rows",
    )
    _facts_type = SelectorFacts
    _has_default_delta = False
    threshold: Tensor  # A scalar, or [N] with `by`.
    taus: Tensor  # With `by`: [N].
    further: Tensor  # With `by`: θ and τ for a class beyond those N.

    def __init__(
        self,
        *,
        cost: float | None = None,
        risk: Any = None,
        accept_rate: float | None = None,
        delta: float | Literal["auto"] | None = "auto",
        max_loss: float | None = None,
        true_risk: bool = False,
        randomized: bool = False,
        seed: int = 0,
        by: Any = None,
        min_rows: int | None = None,
    ) -> None:
        super().__init__()
        if sum(target is not None for target in (cost, risk, accept_rate)) != 1:
            raise ValueError(
                f"give exactly one of cost, risk and accept_rate, got {cost=}, {risk=} and {accept_rate=}"
            )
        self.cost = None if cost is None else checks.number("cost", cost, 0)
        self.by = parse_by(by, "class")
        self.min_rows = None if min_rows is None else checks.integer("min_rows", min_rows, 1)
        if by is None and min_rows is not None:
            raise ValueError("min_rows pools small groups, so it needs by=, such as by='class'")
        self.risk: Any = None if risk is None else risk_setting(risk, self.by)
        self.accept_rate = (
            None if accept_rate is None else checks.number("accept_rate", accept_rate, 0, 1, "(]")
        )
        if delta == "auto":
            self._has_default_delta = True
            delta = None if risk is None or true_risk else _DELTA
        self.delta = None if delta is None else checks.number("delta", delta, 0, 1, "()")
        self.max_loss = None if max_loss is None else checks.number("max_loss", max_loss, 0, ends="()")
        self.true_risk = checks.flag("true_risk", true_risk)
        if delta is not None and (risk is None or not np.all(self.risk) or true_risk):
            raise ValueError(
                "delta certifies a risk from observed losses; give a risk above 0 and no true_risk, or say "
                "delta=None"
            )
        self.randomized = checks.flag("randomized", randomized)
        self.seed = checks.integer("seed", seed, 0)
        self._generator = torch.Generator().manual_seed(self.seed)
        self.register_buffer("threshold", torch.tensor(math.nan, device="cpu"))
        if self.cost is not None and true_risk:
            warn_if_never_worth_it(self, self.max_loss)
            self.threshold = torch.tensor(self.cost, dtype=torch.float64, device="cpu")
            self._facts = SelectorFacts(tau=1.0, equivalent_cost=self.cost)
        elif by is not None:
            self.register_buffer("taus", unfitted())
            self.register_buffer("further", unfitted())

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "_extra_state" in state_dict:
            migrate.selector_settings(self, read_record(state_dict[prefix + "_extra_state"]))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _implied_settings(self) -> dict[str, Any]:
        return {"delta": None} if self.risk is None or self.true_risk else {}

    @property
    def largest_loss(self) -> float | None:
        """`max_loss`, or what the calibration took from the reward. None if the losses are 0 or 1."""
        return self.max_loss or (self._facts.max_loss if self._facts else None)

    @property
    def tau(self) -> Any:
        """τ, the probability of accepting a row whose uncertainty equals `threshold`, and in its shape."""
        return self.taus if (facts := self._calibration()).groups else facts.tau

    @property
    def groups(self) -> list[dict[str, Any]]:
        """With `by`, each group's "name", "classes", "rows", "risk", "threshold" and "accept_rate".

        Where nothing could be certified, "more_rows" is the least number of further labelled rows it needs.
        """
        return [dict(group) for group in self._calibration().groups or ()]

    @property
    def equivalent_cost(self) -> float:
        """The cost of abstaining at which `Selector(cost=…)` has its best cuts around this one.

        It is the expected loss of a row at θ, from a monotone fit of the losses on the uncertainty. For a
        true risk that is θ itself. Where all rows or none are accepted, it is that of the last or first row.
        """
        if (cost := self._calibration().equivalent_cost) is None:
            raise ValueError("with by=, each group has a cut of its own, and no one cost is equivalent")
        return cost

    def calibrate(self, uncertainty: Any, losses: Any = None, *, predicted: Any = None) -> Self:
        """Set θ and τ from uncertainties [n] and observed losses [n], replacing any earlier ones."""
        return self._calibrate(uncertainty, losses, predicted, None, self.max_loss)

    def _calibrate(
        self,
        uncertainty: Any,
        losses: Any,
        predicted: Any,
        classes: Classes | None,
        max_loss: float | None,
    ) -> Self:
        s = checks.uncertainty(uncertainty).detach()
        if losses is None and not self.true_risk:
            raise TypeError(
                "losses are missing; give them, or Selector(true_risk=True) if s is the expected loss"
            )
        losses = checks.non_negative(
            "the true risk" if self.true_risk else "losses", s if self.true_risk else losses, s
        )
        check_losses(self, losses, "has", max_loss)
        values, rows, totals = ranking.tie_groups(s, losses)
        if self.cost is not None:
            warn_if_never_worth_it(self, self.max_loss or float(losses.max()))
        if not needs_rows(self):
            return self

        risk = largest_risk(self)
        target = Target(self.cost, risk, self.accept_rate, self.delta, max_loss, self.seed)
        tau = cost = groups = None
        if self.by is None:
            theta, tau = cut = target.cut(s, losses.detach())
            if cut == NOTHING:
                warn(target.failure(s, losses.detach()), NothingAcceptedWarning)
            self.threshold = values.new_tensor(theta)
            at = min(int(torch.searchsorted(values, self.threshold)), len(values) - 1)
            cost = monotone_risk(rows, totals, at) if self.cost is None else self.cost
        else:
            predicted = self._checked_predicted(predicted, s)
            classes = classes or Classes(fixed_count(self.by, self.risk) or int(predicted.max()) + 1)
            table, groups = cuts(
                target, self.by, self.risk, self.min_rows, classes, s, losses.detach(), predicted
            )
            table = table.to(values)
            self.threshold, self.taus, self.further = (
                table[:-1, 0].clone(),
                table[:-1, 1].clone(),
                table[-1].clone(),
            )
        self._facts = SelectorFacts(
            rows=len(s),
            digest=digest(self.threshold),
            tau=tau,
            equivalent_cost=cost,
            groups=groups,
            tied=_rows_at(self.threshold, s) > max(1, len(s) / 100),
            max_loss=None if self.max_loss else max_loss,
        )
        return self

    def acceptance(self, uncertainty: Any, *, predicted: Any = None) -> Tensor:
        """The probability [B] of accepting each row: 1, τ or 0."""
        s = checks.uncertainty(uncertainty)
        s, theta, tau = self._matched(s, self._checked_predicted(predicted, s))
        return torch.where(s == theta, tau, (s < theta).to(s.dtype))

    def forward(
        self, uncertainty: Any, generator: torch.Generator | None = None, *, predicted: Any = None
    ) -> Tensor:
        """Which rows are accepted, a boolean [B]. `generator` replaces the selector's own for the draws."""
        s = checks.uncertainty(uncertainty)
        return self._forward_checked(s, AT_ONCE, generator, predicted=self._checked_predicted(predicted, s))

    def _forward_checked(
        self,
        s: Tensor,
        checker: Checker,
        /,
        generator: torch.Generator | None = None,
        probs: Tensor | None = None,
        predicted: Tensor | None = None,
    ) -> Tensor:
        s, theta, tau = self._matched(s, predicted)
        if self.randomized:
            draws = next_draws(s, generator or self._generator)
            if probs is not None:
                # Still uniform, and no longer the same for every row where a file is loaded afresh for each.
                draws = (draws + row_draws(probs, self.seed).to(draws)) % 1
            return (s < theta) | ((s == theta) & (draws < tau))
        if isinstance(tau, Tensor):
            return (s < theta) | ((s == theta) & (tau > 0 if self.accept_rate is not None else tau == 1))
        return s <= theta if tau == 1 or self.accept_rate is not None else s < theta

    def _checked_predicted(self, predicted: Any, s: Tensor) -> Any:
        if is_by_class(self):
            return checked_predicted(predicted, s, fixed_count(self.by, self.risk))
        return None

    def _matched(self, s: Tensor, predicted: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        """The uncertainties and θ in one dtype, and τ. With `predicted`, the last two are [B]."""
        facts, theta = self._calibration(), self.threshold
        if s.dtype != theta.dtype:
            if self.delta is not None and facts.tied:
                raise ValueError(
                    f"the risk was certified on tied uncertainties in {theta.dtype}, but these are "
                    f"in {s.dtype}, where rounding can move a whole tie across the threshold and void the "
                    f"certificate; give the outputs in {theta.dtype}, or calibrate in {s.dtype}"
                )
            s = s.float()  # So that 0.1 in float32 still ties with 0.1 in float64.
        if predicted is None:
            return s, cast_to(theta, s), facts.tau
        table = torch.cat(
            [torch.stack([cast_to(theta, s), cast_to(self.taus, s)], 1), cast_to(self.further, s)[None]]
        )
        theta, tau = table[predicted.clamp(max=theta.shape[0])].unbind(1)
        return s, theta, tau

    def _guarantees(self, loss: Loss) -> list[Guarantee]:
        """The risk of all accepted rows and, with `by`, that of each group.

        Without `delta`, they are aims.
        """
        if self.risk is None:
            return []
        facts, limit = self._calibration(), largest_risk(self) or 0
        bound = "about" if self.delta is None else "at most"
        if loss.failure is None:
            words = f"the accepted rows have a mean loss of {bound} {limit:g}"
        else:
            words = f"{bound} {percent(limit)} of the accepted {loss.failure}"
        scope = f"{facts.scope}{with_confidence(self.delta)}"
        shared: Any = {"limit": limit, "delta": self.delta, "selector": self, "loss": loss}
        shared["scale"] = self.largest_loss or 1
        overall = _Risk(f"{words.capitalize()}, {scope}.", name="risk of the accepted", **shared)
        if not facts.groups:
            return [overall]
        part = f"each predicted {'class' if self.by == 'class' else 'group'}"
        words = "the risk is as set for it" if len({x["risk"] for x in facts.groups}) > 1 else words
        text = f"Within {part}, {words}, {scope}{' for all at once' * (self.delta is not None)}."
        overall._is_watched = False  # It follows from the other.
        return [
            overall,
            _Risk(text, name=f"risk of {part}", groups=[x["name"] for x in facts.groups], **shared),
        ]

    def _accepts_nothing(self) -> bool:
        return bool(self.threshold.isneginf().all() and not torch.as_tensor(self.tau, device="cpu").any())

    def _notes(self) -> list[str]:
        if not needs_rows(self):
            return [
                "It takes the uncertainty for the true risk, and needs no calibration. Nothing is guaranteed."
            ]
        facts = self._calibration()
        each = in_words(facts.groups or [], isinstance(self.risk, tuple))
        if self._accepts_nothing():
            return ["No threshold met its target, so nothing is accepted.", *each]
        notes = ["A single class can be worse."] * (self.by is None)
        if self.delta is None:
            new_rows = "random rows of new units" if facts.by_unit else "new rows"
            within = f" within each predicted {'class' if self.by == 'class' else 'group'}" * (
                self.by is not None
            )
            notes = [
                f"It meets its target on those{within}; on {new_rows} that is an estimate, not a guarantee."
            ]
        if self.by is None and self.cost is None and self.threshold.isfinite():
            notes.append(
                f"That is about the cut that is best if abstaining costs {self.equivalent_cost:.3g}."
            )
        return notes + each


@dataclass(eq=False, repr=False, kw_only=True)
class _Risk(Guarantee):
    """The mean `loss` of the rows that a `selector` accepts. A row's group is that of its predicted class."""

    selector: Selector
    loss: Loss

    _is_by_acceptance = True

    def __post_init__(self) -> None:
        self.per_row = ("losses", *self.loss.per_row)
        self._style = "loss" if self.loss.failure is None else "rate"
        self._monitor_words = (
            "the certified risk",
            "losses among the accepted rows" + " of" * bool(self.groups),
        )
        self._is_promised = self._is_watched = self.delta is not None and not self.selector._accepts_nothing()
        if not self._is_promised:
            self._monitor_caveat = (
                "the risk of the accepted rows, which has no certificate; give the selector a delta"
            )

    def failures(
        self, prediction: Prediction, labels: Tensor, losses: Any = None, **per_row: Any
    ) -> tuple[Tensor, Tensor]:
        """`losses` [B] are those of the rows, if they are known already."""
        probs, selector = prediction.probs, self.selector
        if losses is None:
            losses = self.loss.observed(
                prediction.mask, probs, labels, self.loss.checked_values(probs, per_row, AT_ONCE)
            )
        # A class without a group is never accepted, so any will do.
        group_of = torch.zeros(probs.shape[1], dtype=torch.long, device="cpu")
        for group, record in enumerate(selector.groups):
            group_of[record["classes"]] = group
        return group_of.to(probs.device)[probs.argmax(1)].where(prediction.accepted, -1), to_float64(
            losses
        ) / self.scale

    def law(self, counted: float = 1) -> Array:
        """Beta(k + 1, n − k), for the most losses k with which n accepted calibration rows would have passed.

        Without a certificate, the cut is the last of many tries on those rows, so they count half.
        """
        from scipy.stats import binom  # Slow to import.

        facts, limits = self.selector._calibration(), self._risks()
        rows = np.array([x["rows"] * x["accept_rate"] for x in facts.groups or ()] or [facts.rows * counted])
        if self.delta is None:
            return np.stack([rows / 2 * limits + 1, rows / 2 * (1 - limits) + 1]) * (rows > 0)
        delta = self.delta / max(1, int((rows > 0).sum()))
        counts = np.maximum(np.ceil(rows), [_certificate.rows_needed(x, delta, None) for x in limits])
        passed = np.clip(binom.ppf(delta, counts, limits) - 1, 0, counts - 1)
        return np.stack([passed + 1, counts - passed]) * (rows > 0)

    def _risks(self) -> Array:
        """[G], each group's own, in units of `scale`."""
        return np.minimum(np.array([x["risk"] for x in self.selector.groups] or [self.limit]) / self.scale, 1)

    def _limits(self) -> Array:
        risks = self._risks()
        return risks if self.groups else np.full_like(risks, risks.max())

    def _recognises(self, prediction: Prediction, labels: Tensor) -> bool:
        return values_recur(-self.selector.threshold.flatten(), -prediction.uncertainty)


def largest_risk(selector: Selector) -> float | None:
    """The target for all accepted rows together."""
    return max(selector.risk) if isinstance(selector.risk, tuple) else selector.risk


def is_by_class(selector: Selector) -> bool:
    return selector.by is not None and needs_rows(selector)


def _rows_at(thresholds: Tensor, s: Tensor) -> int:
    """The most of the uncertainties `s` [n] that lie within float32's rounding of one finite threshold."""
    ranked, theta = s.sort().values, thresholds[thresholds.isfinite()].to(s)
    low, high = (torch.searchsorted(ranked, theta + side * (1e-5 * theta.abs() + 1e-30)) for side in (-1, 1))
    return int((high - low).max()) if len(theta) else 0


def needs_rows(selector: Selector) -> bool:
    return selector.cost is None or not selector.true_risk


def check_losses(selector: Selector, losses: Tensor, verb: str, max_loss: float | None) -> None:
    """Refuse losses [n, …] that the test of `delta`, or `max_loss`, rules out."""
    if max_loss is not None:
        bad, remedy = losses > max_loss, f"above max_loss={max_loss}; give the largest possible one"
    elif selector.delta is not None:
        bad, remedy = (
            (losses != 0) & (losses != 1),
            "but for a certificate, losses must be 0 or 1; or give max_loss, or say delta=None",
        )
    else:
        return
    if bad.any():
        row = checks.first(bad.reshape(len(bad), -1).any(1))
        raise RowError(
            row, f"losses: row {{row}} {verb} a loss of {losses[row][bad[row]].max():.9g}, {remedy}"
        )


def warn_if_never_worth_it(selector: Selector, largest_loss: float | None) -> None:
    if selector.cost is not None and largest_loss is not None and selector.cost >= largest_loss:
        warn(
            f"cost={selector.cost} is no less than the largest loss, {largest_loss:g}, so nothing will be "
            "rejected; give the cost of abstaining in the units of the loss"
        )

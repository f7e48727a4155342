"""An alarm that may be read at any time."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from torch.utils.data import DataLoader

from torchsets._core import checks, files, markup
from torchsets._core.draws import shuffled
from torchsets._core.errors import warn
from torchsets._core.grouping import Array, as_units, first_of_each_unit, first_rows
from torchsets._parts.part import digest
from torchsets.assessment._logged import logged_prediction
from torchsets.assessment._seen import Seen
from torchsets.assessment._watches import Family, Rows, Stream, of_guarantee, of_predictions
from torchsets.assessment._wealth import BLOCK
from torchsets.data import Outputs
from torchsets.data._logs import LOG
from torchsets.results._prediction import Prediction

_STANDARD_ERRORS, _CHANCE = 4.5, 1e-6
_MOST_EXCESS = 1.5


class Sampling:
    """`usual` is the acceptance rate at calibration, or None if that is unknown.

    `counts` [5] has the accepted rows and all rows of the stream, the same for labels that came late or for
    only some rows, and how many labelled rows have come since the last one that was accepted.
    `excess` [1] is how many more accepted rows have counted towards the coverage than the stream's mix has.
    """

    def __init__(self, usual: float | None) -> None:
        self.usual, self.counts, self.excess = usual, np.zeros(5, np.int64), np.zeros(1)

    def add_rows(self, accepted: Array) -> None:
        self.counts[:2] += [int(accepted.sum()), len(accepted)]

    def add_labelled(self, accepted: Array, are_picked: bool, are_the_rest: bool) -> Array:
        """Return how much each of these rows [B] counts towards the coverage of all rows, from 0 to 1.

        Labels `are_picked` if they came late or for only some rows, and `are_the_rest` if every row now has
        one. Picked labels may favour accepted or rejected rows, and `bias` would show that only after they
        had raised an alarm. So they always count in the stream's own mix of the two.
        """
        is_fair = not are_picked or (are_the_rest and self.bias() is None)
        if are_picked:
            self.counts[2:4] += [int(accepted.sum()), len(accepted)]
        self.counts[4] = accepted[::-1].argmax() if accepted.any() else self.counts[4] + len(accepted)
        rate = self.counts[0] / self.counts[1] if self.counts[1] else self.usual
        if is_fair or rate is None or not (steps := accepted - rate).any():
            return np.full(len(accepted), float(not self._are_all_rejected()))
        weights, excess = [], float(self.excess[0])
        for step in steps.tolist():
            before, excess = excess, max(-_MOST_EXCESS, min(_MOST_EXCESS, excess + step))
            weights.append((excess - before) / step if step else 1)
        self.excess[0] = excess
        return np.array(weights)

    def _are_all_rejected(self) -> bool:
        return bool(self.usual and (1 - self.usual) ** int(self.counts[4]) < _CHANCE)

    def bias(self) -> str | None:
        """Why the labelled rows seem not to be a random sample, if they do."""
        accepted, rows, own_accepted, own, streak = self.counts.tolist()
        if self._are_all_rejected():
            return f"the last {streak} labelled rows were all rejected"
        if rows and own:
            rate = (accepted + own_accepted) / (rows + own)
            error = math.sqrt(rate * (1 - rate) * (1 / own + 1 / rows))
            # The second term is for small counts, where the error alone is too hopeful.
            if abs(own_accepted / own - accepted / rows) > _STANDARD_ERRORS * error + 3 / own:
                rates = own_accepted / own, accepted / rows
                return f"{rates[0]:.0%} of the labelled rows were accepted, against {rates[1]:.0%} of all"
        return None


_FORMAT, _VERSION = "torchsets monitor", 2
_SEEN, _LISTED = "seen.", 10
_REMEDY = "Label a random sample of the new rows, calibrate on it, and start a new monitor."


class Monitor:
    """Watches a calibrated classifier: its promises where there are labels, and its predictions always.

    While the rows are independent and like the calibration's, the chance of a false alarm, *ever*, is at most
    `delta`, however often you look. It remembers each row of `Outputs`, and counts it once.

    Args:
        classifier: a calibrated `SetClassifier`.
        delta: the chance of a false alarm.

    Examples:
        >>> logits = 3 * torch.randn(3000, 5)
        >>> classifier = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1))
        >>> monitor = ts.Monitor(classifier.calibrate([(logits, logits.softmax(1).multinomial(1))]))
        >>> monitor.update(3 * torch.randn(500, 5)).alarm, monitor.update(torch.randn(500, 5)).alarm
        (False, True)
    """

    def __init__(self, classifier: Any, delta: float = 0.05) -> None:
        if not hasattr(classifier, "_targets"):
            raise TypeError(f"classifier must be a calibrated SetClassifier, got {type(classifier).__name__}")
        self.classifier, self.delta = classifier, checks.number("delta", delta, 0, 1, "()")
        pipeline = classifier._current_pipeline()
        pipeline.require_ready()
        # Stored states have the risks last, wherever the selector stands among the steps.
        targets = sorted(classifier._targets(), key=lambda x: x.name.startswith("risk of"))
        profile = classifier._profile()
        steps = [step for step in pipeline.steps if step.active]
        is_set = any(step.threshold and step.threshold._facts for step in steps)
        found = list(
            of_predictions(
                profile,
                profile and classifier._names(profile.classes),
                {step.name: step.threshold_count() for step in steps}
                | {"acceptance": sum(step.threshold_count() for step in steps if step.declines)},
                is_set and not classifier._was_set_by_unit(),
            )
        )
        caveats = [*(x for x in found if isinstance(x, str)), *(x._monitor_caveat for x in targets)]
        self._unwatched = list(dict.fromkeys(filter(None, caveats)))
        families = [
            [of_guarantee(x) for x in targets if x._is_watched and x.needs_labels == labelled]
            for labelled in (False, True)
        ]
        families[0] += [x for x in found if isinstance(x, Family)]
        if not any(families):
            raise ValueError(
                "there is nothing to watch; call calibrate on the classifier, with rows that no part saw"
            )
        part = self.delta / sum(map(bool, families))
        self._all, self._labelled = (
            Stream(families[0], part, "row"),
            Stream(families[1], part, "labelled row"),
        )
        profile = classifier._facts and classifier._facts.profile
        self._sampling = Sampling(profile.accepted / profile.rows if profile else None)
        self._facts, self._thresholds = classifier._facts, classifier._threshold_digests()
        self._seen = Seen()

    def update(self, x: Any, labels: Any = None, *, late: bool = False, **per_row: Any) -> Self:
        """Take the next rows, in the order in which they came.

        Args:
            x: what the classifier takes, or a `DataLoader`; or its `Prediction`, which spares the model;
                or an exported file's log, as `Outputs.load` reads it.
                Rows of `Outputs` or of an `image_folder` that were given before are not counted again, and
                their labels count once. Any other input is taken to hold new rows.
            labels: [B], with −1 for a row that has none. By default, those that `x` holds. Which rows get
                one may depend on whether they were accepted, but on nothing else about them.
            late: these rows were given before, and only their labels are new.
            per_row: as for the classifier, and `units`, of which one row each counts.
        """
        classifier = self.classifier
        if classifier._facts is not self._facts and classifier._threshold_digests() != self._thresholds:
            raise ValueError("the classifier was calibrated again since this monitor began; start a new one")
        x, units = classifier._as_outputs(x), per_row.pop("units", None)
        is_loader = isinstance(x, DataLoader)
        x = self.classifier.collect(x) if is_loader else x
        if is_stored := isinstance(x, Outputs):
            labels, units = (x.labels if labels is None else labels), (x.units if units is None else units)
        if is_stored and x.form == LOG:
            prediction = logged_prediction(classifier, x)
        else:
            prediction = x if isinstance(x, Prediction) else classifier(x, **per_row)
        given = {**(x.per_row if is_stored else {}), **per_row}
        rows = Rows(
            prediction, {name: checks.per_row(name, value, prediction.mask) for name, value in given.items()}
        )
        if late and labels is None:
            raise ValueError("late rows bring only their labels, and these have none; give labels")
        if not (count := len(prediction)):
            return self
        has_label = np.zeros(count, bool) if labels is None else self._take_labels(rows, labels)
        was_counted, was_labelled = np.full(count, late), np.zeros(count, bool)
        is_remembered = is_stored and (not is_loader or x.paths is not None)
        order = np.arange(count)
        if is_remembered:
            seen, (own, places) = self._seen, self._seen.find(x, has_label)
            was_counted |= (places < len(seen)) | seen.fed_before(x, b"rows", self.rows[0])
            was_labelled |= np.r_[seen.columns["labelled"], was_labelled][places]
            was_labelled |= seen.fed_before(x, b"labels", self.rows[1])
            order = _once_each(order, places, has_label)
        unit_of = np.arange(count)
        if units is not None:
            unit_of = as_units(units, prediction.mask).numpy(force=True)
            was_counted, was_labelled = _with_their_groups(unit_of, was_counted, was_labelled)
        if is_stored and (copies := classifier._copies_in(x)) is not None:
            was_counted, was_labelled = _with_their_groups(copies, was_counted, was_labelled)
            order = _once_each(order, copies, has_label)
        new_label = has_label & ~was_labelled
        order = order[(~was_counted | new_label)[order]]
        if units is not None or (is_stored and x.paths is not None) or _is_sorted(rows, order):
            # The order of a folder or of a sorted table is not that of time.
            mixed = torch.from_numpy(order)[shuffled(len(order), 0)]
            order = (mixed if units is None else first_of_each_unit(torch.from_numpy(unit_of), mixed)).numpy()
        new, labelled = order[~was_counted[order]], order[new_label[order]]
        self._add(rows, new, labelled)
        if is_remembered:
            self._seen.add(own, places, was_labelled | np.isin(unit_of, unit_of[labelled]))
        if len(labelled) and (bias := self._sampling.bias()) and not self.alarm:
            warn(_not_a_sample(bias))  # With an alarm, the summary says it.
        return self

    @property
    def alarm(self) -> bool:
        """Whether something has changed. Once on, it stays on."""
        return any(stream.wealth.state["alarms"][0].any() for stream in (self._all, self._labelled))

    @property
    def findings(self) -> list[dict[str, Any]]:
        """For each rate that has moved: its "family", "what" it is of, its "usual" value, and its "rate".

        That was measured from about the row "since" to the row "found_at". "counted_in" is "row" or
        "labelled row".
        """
        return [
            x
            for stream in (self._labelled, self._all)
            for x in sorted(stream.findings(), key=lambda x: x["found_at"])
        ]

    @property
    def evidence(self) -> dict[str, float]:
        """For each family of rates that is watched, how near it is to an alarm, which sounds at 1."""
        return self._all.evidence() | self._labelled.evidence()

    @property
    def rows(self) -> tuple[int, int]:
        """How many have been counted, and how many with labels."""
        return self._all.wealth.rows, self._labelled.wealth.rows

    @property
    def summary(self) -> str:
        """What moved, by how much, since about when, and what to do; and what is not watched."""
        (rows, labelled), findings = self.rows, self.findings
        lines = [f"{'ALARM' if findings else 'No alarm'} after {rows} rows, {labelled} of them with labels."]
        families = (*self._all.families, *self._labelled.families)
        of_losses = [x.name for x in families if x.scale != 1]
        # The rates of these two families say much the same, so the first of each will do.
        keys = [
            x["family"] if x["family"] in ("the uncertainty", "the set sizes") else x["what"]
            for x in findings
        ]
        shown = [x for place, x in enumerate(findings) if keys.index(keys[place]) == place]
        lines += [_in_words(x, ".3g" if x["family"] in of_losses else ".1%") for x in shown[:_LISTED]]
        lines += [f"  {len(shown) - _LISTED} more rates moved."] * (len(shown) > _LISTED)
        if any(x["counted_in"] != "row" for x in findings):
            lines.append(f"A promise no longer holds. {_REMEDY}")
        elif findings:
            lines.append(
                f"These rows are unlike the calibration's, so nothing is promised for them. {_REMEDY}"
            )
        else:
            lines.append(
                f"A false alarm has a chance of at most {self.delta:g}, over all looks, if the rows are "
                "independent. Only labels can confirm a promise."
            )
            if rough := [x.name for x in families if not x.is_proven]:
                lines.append(f"That chance rests on an approximate bound for {' and for '.join(rough)}.")
        if bias := self._sampling.bias():
            lines.append(f"{_not_a_sample(bias).capitalize()}.")
        for words, stream in {"Watched": self._all, "Watched with labels": self._labelled}.items():
            lines += [f"{words}: {', '.join(x.name for x in stream.families)}."] * bool(stream.families)
            lines += [f"  {x.guarantee.text}" for x in stream.families if x.guarantee]
        return markup.lines([*lines, *(f"It cannot watch {x}." for x in self._unwatched)])

    def save(self, path: files.Name) -> None:
        """Write the state, without the classifier. If that fails, an earlier file at `path` stays whole."""
        about = {"format": _FORMAT, "format_version": str(_VERSION), "delta": json.dumps(self.delta)}
        content = safetensors.numpy.save(
            self._arrays() | self._optional_arrays(),
            about | {"classifier": self._identity(), "digest": self._digest()},
        )
        files.write_whole(path, lambda file: file.write(content))

    @classmethod
    def load(cls, path: files.Name, classifier: Any) -> Self:
        """Go on where `save` left off, with the classifier that it was watching."""
        try:
            with safetensors.safe_open(path, "np") as file:
                about, arrays = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged, or is not the state of a monitor ({error})") from error
        if about.get("format") != _FORMAT:
            raise ValueError(f"{path} is not the state of a monitor; name a new file to start one")
        if about.get("format_version") not in ("1", str(_VERSION)):
            raise ValueError(f"{path} has the newer format {about.get('format_version')}; upgrade torchsets")
        monitor = cls(classifier, json.loads(about["delta"]))
        if about["classifier"] != monitor._identity() or any(
            arrays[name].shape != x.shape for name, x in monitor._arrays().items()
        ):
            raise ValueError(
                f"{path} watched another predictor or calibration; name a new file to start anew"
            )
        monitor._restore(arrays)
        if about["digest"] != monitor._digest():
            raise ValueError(f"{path} is damaged or was edited; name a new file to start anew")
        return monitor

    def __repr__(self) -> str:
        return self.summary

    def __getstate__(self) -> tuple[Any, ...]:
        return self.classifier, self.delta, self._arrays() | self._optional_arrays()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Monitor.__init__(self, *state[:2])
        self._restore(state[2])

    def _take_labels(self, rows: Rows, labels: Any) -> Array:
        """Check the labels and give them to the rows. Returns which rows [B] have one."""
        kind, mask = self.classifier._source.kind, rows.prediction.mask
        known = np.ones(len(mask), bool)
        if not kind.multilabel and not checks.is_multi_hot(labels, mask):
            labels = checks.integers("labels", labels, len(mask))
            known, labels = (labels != -1).numpy(force=True), labels.masked_fill(labels == -1, 0)
        rows.labels = kind.labels(labels, mask)
        return known

    def _add(self, rows: Rows, new: Array, labelled: Array) -> None:
        """Count the `new` rows, and the labels of the `labelled` ones. Both are lists of row numbers."""
        # All are judged before any is counted, so that a refusal changes nothing.
        unlabelled, with_labels = rows[new], rows[labelled]
        for stream, own in ((self._all, unlabelled), (self._labelled, with_labels)):
            guarantees = [x.guarantee for x in stream.families if x.guarantee and len(own.prediction)]
            own.failures = {x: x._judged(own.prediction, own.labels, own.per_row) for x in guarantees}
        if len(new):
            self._sampling.add_rows(unlabelled.accepted)
            self._all.add(unlabelled)
        if len(labelled):
            are_the_rest = self.rows[0] - self.rows[1] == len(labelled)
            are_picked = not np.array_equal(new, labelled)
            with_labels.weights = self._sampling.add_labelled(with_labels.accepted, are_picked, are_the_rest)
            self._labelled.add(with_labels)

    def _arrays(self) -> dict[str, Array]:
        streams = {"all": self._all, "labelled": self._labelled}
        found = {f"{name}.{key}": x for name, one in streams.items() for key, x in one.wealth.state.items()}
        return found | {"sampling": self._sampling.counts, "fed": self._seen.fed}

    def _optional_arrays(self) -> dict[str, Array]:
        """Those that are left out while they hold only zeros."""
        found = {_SEEN + name: x for name, x in self._seen.columns.items()}
        return {name: x for name, x in (found | {"excess": self._sampling.excess}).items() if x.any()}

    def _restore(self, arrays: Mapping[str, Array]) -> None:
        for name, x in self._arrays().items():
            x[...] = arrays[name]
        self._sampling.excess[:] = arrays.get("excess", 0)
        self._seen.restore({k.removeprefix(_SEEN): x for k, x in arrays.items() if k.startswith(_SEEN)})

    def _identity(self) -> str:
        profile = self._facts and self._facts.profile
        return digest([self._thresholds, profile and profile.to_json()])

    def _digest(self) -> str:
        more = [hashlib.sha256(x.tobytes()).hexdigest() for x in self._optional_arrays().values()]
        return digest([*(x.tolist() for x in self._arrays().values()), *more])


def _in_words(x: Mapping[str, Any], style: str) -> str:
    return (
        f"  {x['what'][0].upper()}{x['what'][1:]}: {x['rate']:{style}} in place of {x['usual']:{style}}, "
        f"since about {x['counted_in']} {x['since']} (found at {x['found_at']})."
    )


def _not_a_sample(bias: str) -> str:
    return (
        f"{bias}, so they look like no random sample, and many of them do not count towards the coverage of "
        "all rows. Label rows drawn at random, whatever was predicted for them"
    )


def _once_each(index: Array, groups: Array, has_label: Array) -> Array:
    """Of the rows at `index`, one for each of the `groups` [B]: its first with a label, or else its first."""
    index = index[np.argsort(~has_label[index], kind="stable")]
    return np.sort(index[first_rows(groups[index])])


def _with_their_groups(groups: Array, *masks: Array) -> list[Array]:
    """Each of the `masks` [B], with every row that shares one of the `groups` [B] with a marked one."""
    return [np.isin(groups, groups[mask]) for mask in masks]


def _is_sorted(rows: Rows, index: Array) -> bool:
    """Whether those at `index` are grouped by their label or top class, or ordered by their confidence."""
    if len(index) <= BLOCK:
        return False
    for classes in (rows.predicted, None if rows.labels is None else rows.labels.numpy(force=True)):
        if classes is not None and classes.ndim == 1:
            stretches = 1 + np.count_nonzero(np.diff(classes[index]))
            if stretches <= len(index) / 2 and 1 < stretches == len(np.unique(classes[index])):
                return True
    steps = np.diff(rows.uncertainty(of_selector=False)[index])
    return bool((steps > 1e-6).any() != (steps < -1e-6).any())

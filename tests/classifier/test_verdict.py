"""Kept, broken or too few rows: against the laws written out, and by simulation."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
from scipy import stats

import torchsets as ts
from benchmarks import verdicts
from samples import draw, honest, votes
from torchsets import rewards, scores
from torchsets._core.intervals import effective_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*at chance")


def lac(calibration_rows, alpha=0.1, **options):
    """True-class scores of 1, 2, … over n + 1."""
    p = torch.arange(1, calibration_rows + 1).double() / (calibration_rows + 1)
    rows = ts.Outputs(probs=torch.stack([p, 1 - p], 1), labels=[0] * calibration_rows)
    return ts.SetClassifier(None, ts.Conformal(scores.LAC(), alpha, **options), outputs="probs").calibrate(
        rows
    )


def missing(misses, rows, **more):
    return ts.Outputs(probs=[[1 - 1e-9, 1e-9]] * rows, labels=[1] * misses + [0] * (rows - misses), **more)


@pytest.mark.parametrize(
    ("calibration", "misses", "rows", "verdict", "why"),
    [
        (1000, 500, 5000, "kept", "90.00%, on 5000 rows."),
        (1000, 570, 5000, "kept", "within chance"),
        (1000, 650, 5000, "broken", "cannot explain"),
        (100000, 570, 5000, "broken", "cannot explain"),
        (50, 700, 5000, "too few rows", "calibrate on more rows"),
        (50, 450, 5000, "kept", ""),
        (1000, 0, 20, "too few rows", "about 200 such rows"),
        (1000, 0, 40, "kept", ""),
        (1000, 10, 100, "too few rows", "about 200 such rows"),
        (1000, 21, 200, "too few rows", "about 202 such rows"),
        (1000, 38, 300, "too few rows", "test on more rows"),
        (1000, 5, 5, "broken", "0.00%, on 5 rows"),
    ],
)
def test_the_three_verdicts(calibration, misses, rows, verdict, why):
    evaluation = lac(calibration).evaluate(missing(misses, rows))
    (promise,) = evaluation.promises
    assert evaluation.verdict == promise["verdict"] == verdict and why in promise["why"]
    assert [promise["promised"], promise["measured"]] == pytest.approx([0.9, 1 - misses / rows])
    assert repr(evaluation).startswith(f"Verdict: {verdict}") and next(iter(evaluation)) == "verdict"
    assert json.loads(json.dumps(dict(evaluation), allow_nan=False)) == dict(evaluation)


def test_the_p_value_counts_the_orders_of_all_scores():
    """Of 9 calibration and 4 test scores, every order is as likely. The threshold is the second smallest."""
    places = list(itertools.combinations(range(13), 4))
    misses = [sum(x < sorted(set(range(13)) - set(own))[1] for x in own) for own in places]
    for count in (2, 3, 4):
        (promise,) = lac(9, 0.2).evaluate(missing(count, 4)).promises
        assert promise["p_value"] == pytest.approx(np.mean(np.array(misses) >= count), abs=1e-8)


@pytest.mark.parametrize("delta", [None, 0.05, 0.5])
@pytest.mark.parametrize(("calibration", "rows"), [(39, 3000), (500, 500), (5000, 60)])
def test_the_exact_chance_of_a_false_alarm(calibration, rows, delta):
    classifier = lac(calibration, delta=delta)
    place = round(float(classifier.rule.threshold) * (calibration + 1))
    low, high = 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (
            (low, middle)
            if classifier.evaluate(missing(middle, rows)).verdict == "broken"
            else (middle, high)
        )
    assert stats.betabinom.sf(high - 1, rows, place, calibration + 1 - place) <= 0.025
    assert stats.binom.sf(high - 1, rows, 0.1) <= 0.025


def test_groups_add_up_as_independent_calibrations():
    law, groups = np.array([[1.0, 3], [9, 12]]), torch.arange(80) >= 30

    class TwoThresholds(ts.Guarantee):
        def failures(self, prediction, labels):
            return groups.long(), torch.arange(80) % 3 == 0

        def law(self, counted=1):
            return law

        def _limits(self):
            return np.full(2, 0.1)

    classifier, random = lac(1000), np.random.default_rng(0)
    classifier.rule.guarantees = lambda: [TwoThresholds("Few fail.", 0.1)]
    drawn = random.binomial([30, 50], random.beta(*law, (200000, 2))).sum(1)
    (promise,) = classifier.evaluate(missing(8, 80)).promises
    assert promise["p_value"] == pytest.approx((drawn >= 27).mean(), abs=0.002)


def test_heavy_rows_are_worth_less_and_less_still_if_they_fail():
    weights, groups = np.array([1.0, 1, 1, 5]), np.zeros(4, int)
    assert effective_rows(weights, np.array([1.0, 0, 0, 0]), groups, 1) == pytest.approx(64 / 28)
    assert effective_rows(weights, np.array([0.0, 0, 0, 5]), groups, 1) == pytest.approx(8 / 5)


def test_copies_of_a_row_are_no_more_evidence_than_it():
    assert lac(1000).evaluate(missing(100, 500)).verdict == "broken"
    copies = lac(1000).evaluate(missing(100, 500, units=torch.arange(500) // 50))
    assert copies.verdict == "too few rows" and "about 10000 such rows" in copies.promises[0]["why"]


@pytest.mark.parametrize("by_prediction", [False, True])
def test_one_bad_class_is_named_where_the_whole_looks_fine(by_prediction):
    selector = ts.Selector(risk=0.25, delta=0.05, by="class") if by_prediction else None
    rule = rewards.TopK(1) if by_prediction else ts.Conformal(scores.LAC(), 0.1, by="class")
    classifier = ts.SetClassifier(None, rule, selector=selector, classes=list("abcdef")).calibrate(
        honest(20000)
    )
    rows = honest(12000)
    assert classifier.evaluate(rows).verdict == "kept"
    # Hard rows of the other classes are left out, so that the whole hides the one.
    prediction = classifier(rows)
    part = prediction.probs.argmax(1) if by_prediction else rows.labels
    failed = ~prediction.mask[range(len(rows)), rows.labels]
    dropped = torch.where(part == 2, ~failed, failed) & (torch.rand(len(rows)) < 0.6)
    whole, each = classifier.evaluate(rows[~dropped]).promises
    assert (whole["verdict"], each["verdict"]) == ("kept", "broken")
    assert [group["name"] for group in each["broken_groups"]] == ["c"] and "c (" in each["why"]


def test_a_class_without_rows_is_not_confirmed():
    rows = honest(20000)
    for options in ({"by": "class"}, {"average": "macro"}):
        classifier = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1, **options)).calibrate(
            honest(20000)
        )
        assert classifier.evaluate(rows).verdict == "kept"
        assert classifier.evaluate(rows[rows.labels > 0]).verdict == "too few rows"


def test_a_risk_is_told_in_the_words_of_its_loss():
    def promise(rule, **options):
        classifier = ts.SetClassifier(None, rule, selector=ts.Selector(risk=0.2, **options))
        evaluation = classifier.calibrate(honest(3000)).evaluate(honest(3000))
        assert evaluation.promises[0]["measured"] == pytest.approx(evaluation.risk)
        return evaluation.promises[0]["promise"], evaluation.promises[0]["guaranteed"]

    alike = ", for new rows like the calibration's"
    assert promise(rewards.TopK(1), delta=0.1) == (
        f"At most 20% of the accepted answers are wrong{alike}, with 90% confidence.",
        True,
    )
    assert promise(rewards.TopK(2), delta=None) == (
        f"About 20% of the accepted sets lack the true class{alike}.",
        False,
    )
    assert promise(rewards.FBeta(1), delta=None) == (
        f"The accepted rows have a mean loss of about 0.2{alike}.",
        False,
    )


@pytest.mark.filterwarnings("ignore:no threshold")
def test_nothing_promised_and_nothing_accepted():
    assert ts.SetClassifier(None, rewards.TopK(1)).evaluate(honest(9)).verdict == "no promise"
    classifier = ts.SetClassifier(None, rewards.TopK(1), selector=ts.Selector(risk=1e-4, delta=0.1))
    (promise,) = classifier.calibrate(honest(99)).evaluate(honest(99)).promises
    assert (promise["verdict"], promise["rows"], promise["measured"]) == ("too few rows", 0, None)


def test_a_withdrawn_promise_is_still_tested():
    model, rows = torch.nn.Linear(6, 6, bias=False), honest(2000)
    model.weight.data, loader = torch.eye(6), [(rows.logits, rows.labels)]
    classifier = ts.SetClassifier(model, ts.Conformal(scores.LAC(), 0.1)).calibrate(loader)
    model.weight.data *= 3
    classifier.trust = ["model"]
    (promise,) = classifier.evaluate(loader).promises
    assert (
        promise["verdict"] == "broken" and not promise["guaranteed"] and "Out of date" in promise["promise"]
    )


@pytest.mark.parametrize("name", verdicts.CASES)
def test_every_kind_of_promise_can_break(name):
    assert verdicts.CASES[name].verdicts(2, noise=1).keys() <= {"broken", "too few rows"}
    assert "worst" in name or verdicts.CASES[name].verdicts(3, noise=1)["broken"]


@pytest.mark.slow
def test_sound_predictors_are_seldom_called_broken():
    """Few runs of each kind: `benchmarks/verdicts.py` has a thousand."""
    runs = 20
    broken = [case.verdicts(runs)["broken"] for case in verdicts.CASES.values()]
    assert max(broken) <= stats.binom.ppf(0.99, runs, 0.05) and sum(broken) <= math.floor(
        0.025 * runs * len(broken)
    )


@pytest.mark.parametrize(
    "build",
    [
        verdicts.sets,
        verdicts.weighted,
        verdicts.triage,
        lambda: verdicts.answers(delta=0.05),
        lambda: verdicts.answers(risk=0.1, delta=0.05, by=[0, 1] * 5),
        lambda: ts.SetClassifier(None, ts.Conformal(scores.APS(), 0.1)),
    ],
)
def test_the_calibration_rows_confirm_nothing(build):
    rows = verdicts.plain(4000)
    classifier = build().calibrate(rows)
    again = classifier.evaluate(rows[torch.randperm(4000)])
    assert again.verdict == "too few rows" and "test on new ones" in again.promises[0]["why"]
    assert "new ones" not in str(classifier.evaluate(verdicts.plain(4000)).promises)


def test_coarse_scores_that_recur_are_not_taken_for_the_same_rows():
    def rows():
        probs = votes(4000, 5, 100)
        return ts.Outputs(probs=probs, labels=draw(probs))

    classifier = ts.SetClassifier(
        None, ts.Conformal(scores.LAC(), 0.2), outputs="probs", selector=ts.Selector(risk=0.15)
    )
    assert classifier.calibrate(rows()).evaluate(rows()).verdict == "kept"

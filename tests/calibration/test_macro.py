"""Coverage averaged over the classes."""

import math
from fractions import Fraction

import pytest
import torch

import torchsets as ts
from samples import draw, votes
from torchsets import metrics, scores, stages

quietly = pytest.mark.filterwarnings("ignore:alpha=.* is used up")
PRIORS = 0.6 ** torch.arange(8.0)


def macro(alpha, score=None, **more):
    return ts.Conformal(score or scores.LAC(), alpha, average="macro", **more)


def long_tail(rows):
    labels = PRIORS.multinomial(rows, True)
    logits = 1.5 * (1.5 * torch.eye(8)[labels] + torch.randn(rows, 8)) + PRIORS.log()
    return ts.Outputs(logits=logits, labels=labels)


def by_definition(true, labels, weights, alpha):
    each = [Fraction(weights[y], sum(weights) * labels.count(y)) for y in labels]
    needed = 1 - Fraction(str(alpha)) + max(each)
    enough = [t for t in true if sum(w for w, s in zip(each, true, strict=True) if s >= t) >= needed]
    return max(enough, default=-math.inf)


@quietly
@pytest.mark.filterwarnings("ignore:the threshold is 0")
@pytest.mark.parametrize("weights", [[1] * 6, [3, 0, 1, 1, 2, 5]])
@pytest.mark.parametrize("rows", [7, 40, 150])
def test_the_threshold_and_the_p_values_are_their_definition(weights, rows, device):
    probs = torch.cat([votes(rows), torch.randn(rows, 6).softmax(1)]).to(device)
    labels = draw(probs + 0.01)
    rule = macro(0.5, class_weights=weights).calibrate(probs, labels)
    true = probs.gather(1, labels[:, None])[:, 0].tolist()
    for alpha in (0.051, 0.203, 0.5001):
        other = rule.with_alpha(alpha)
        assert other.threshold == by_definition(true, labels.tolist(), weights, alpha)
        assert torch.equal(rule.p_values(probs) > alpha, other(probs))


def test_a_sum_that_meets_its_bound_exactly_counts():
    """With 100 rows that weigh 0.01, 91 reach 1 − 0.1 + 0.01."""
    true, labels = torch.linspace(0.01, 0.5, 100).double(), torch.arange(100) % 10
    probs = ((1 - true) / 9)[:, None].repeat(1, 10).scatter(1, labels[:, None], true[:, None])
    assert macro(0.1).calibrate(probs, labels).threshold == true[9]


def test_classes_without_rows_count_as_missed():
    probs, labels = torch.randn(300, 4).softmax(1), torch.arange(300) % 3
    with pytest.warns(UserWarning, match="1 classes without rows, which weigh 0.25"):
        assert macro(0.2).calibrate(probs, labels).threshold == -math.inf
    assert macro(0.2, class_weights=[1, 1, 1, 0]).calibrate(probs, labels).threshold > 0
    allowed = ts.SetClassifier(None, macro(0.2), outputs="probs", allowed=[0, 1, 2])
    summary = allowed.fit(ts.Outputs(probs=probs, labels=probs[:, :3].multinomial(1)[:, 0])).summary
    assert allowed.rule.threshold > 0 and "the mean allowed class" in summary.text
    assert (summary.coverage, summary.mean_class_coverage) == (None, 0.8)


@quietly
@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "ties", "units", "stage"])
def test_the_mean_class_is_covered(case):
    def rows(count):
        found, twice = long_tail(count), torch.arange(count * (1 + (case == "units"))) % count
        logits = found.logits.round() if case == "ties" else found.logits
        return ts.Outputs(
            logits=logits[twice], labels=found.labels[twice], units=twice if case == "units" else None
        )

    new, runs, found = rows(20000), 30 if case == "stage" else 100, []
    for _ in range(runs):
        own = {"stages": [stages.Stacked(0)], "split": {"stage": 1, "rule": 4}} if case == "stage" else {}
        found.append(
            metrics.mean_class_coverage(
                ts.SetClassifier(None, macro(0.2), **own).fit(rows(1000))(new).mask, new.labels
            )
        )
    assert 0.8 - 0.008 < sum(found) / runs < 0.84
    plain = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.2)).fit(rows(1000))
    assert plain.evaluate(new).mean_class_coverage < 0.7


def test_prevalence_gives_smaller_sets_and_tuning_finds_that():
    rows, new, prevalence = long_tail(8000), long_tail(8000), scores.Prevalence(PRIORS)
    lac, best = (ts.SetClassifier(None, macro(0.2, x)).fit(rows).evaluate(new) for x in (None, prevalence))
    assert best.mean_size < 0.9 * lac.mean_size and best.mean_class_coverage == pytest.approx(0.8, abs=0.03)
    tuned = macro(0.2, ts.Tuned([scores.LAC(), prevalence])).calibrate(rows.logits.softmax(1), rows.labels)
    assert tuned.chosen_score is prevalence
    assert scores.Prevalence([1, 3], [3, 1])([[0.5, 0.5]])[0].tolist() == pytest.approx([3, 1 / 3])


def test_the_warning_for_few_rows_of_a_class_names_it():
    rows = long_tail(100)
    with pytest.warns(UserWarning, match='average="macro"'):
        ts.Conformal(scores.LAC(), 0.1, by="class").calibrate(rows.logits.softmax(1), rows.labels)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: macro(0.1, by="class"), "leave out by and delta"),
        (lambda: macro(0.1, delta=0.1), "leave out by and delta"),
        (lambda: macro(0.1, class_weights=[0, 0]), "at least one a weight"),
        (lambda: macro(0.1, class_weights=[1] * 3).calibrate([[0.5, 0.5]], [0]), "class_weights"),
        (lambda: ts.Conformal(scores.LAC(), 0.1, average="mean"), "average must be"),
        (lambda: ts.Conformal(scores.LAC(), 0.1, class_weights=[1, 2]), "WeightedConformal"),
        (lambda: scores.Prevalence([1, 0]), "above 0"),
        (lambda: scores.Prevalence([1, 1, 1])([[0.5, 0.5]]), "model_priors"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()

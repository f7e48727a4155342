"""Sets for each side of the selector, and the figures for the parts that a user acts on."""

import json
from pathlib import Path

import pytest
import torch

import torchsets as ts
from samples import distorted, draw, honest, telling
from torchsets import heads, metrics, rewards, scores, stages


def triage(selector=None, alpha=0.2, **more):
    rule = ts.Conformal(scores.LAC(), alpha, by="accepted")
    selector = selector or ts.Selector(accept_rate=0.5)
    return ts.SetClassifier(None, rule, **{"selector": selector, "loss": "top1", "progress": False, **more})


def test_the_rule_alone_is_two_rules(device):
    rows = honest(300)
    probs, accepted = rows.logits.softmax(1).to(device), torch.rand(300) < 0.4
    rule = ts.Conformal(scores.APS(), 0.2, by="accepted", delta=0.3).calibrate(
        probs, rows.labels, accepted=accepted
    )
    for side in (accepted, ~accepted):
        alone = ts.Conformal(scores.APS(), 0.2, delta=0.3).calibrate(probs[side], rows.labels[side])
        assert torch.equal(rule(probs, accepted=accepted)[side], alone(probs[side]))
        assert torch.equal(rule.p_values(probs, accepted=accepted)[side], alone.p_values(probs[side]))


CASES = {
    "plain": {},
    "ties": {},
    "units": {},
    "by class": {"selector": lambda: ts.Selector(accept_rate=0.5, by="class", randomized=True)},
    "allowed": {"allowed": lambda: range(5)},
    "stage": {"stages": lambda: [stages.Stacked(0)], "split": lambda: {"stage": 1, "rule": 1, "selector": 1}},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is at chance")
@pytest.mark.parametrize("case", CASES)
def test_each_side_is_covered(case):
    def rows(count):
        found, twice = distorted(count), torch.arange(count * (1 + (case == "units"))) % count
        logits = (found.logits / 4).round() if case == "ties" else found.logits
        labels = draw((logits[:, :5] / 3).softmax(1)) if case == "allowed" else found.labels
        return ts.Outputs(
            logits=logits[twice], labels=labels[twice], units=twice if case == "units" else None
        )

    new, found = rows(10000), []
    for _ in range(60):
        prediction = triage(**{name: make() for name, make in CASES[case].items()}).fit(rows(400))(new)
        found.append(metrics.side_coverage(prediction.mask, new.labels, prediction.accepted))
    assert torch.stack(found).mean(0).tolist() == pytest.approx(
        [0.805] * 2, abs=0.1 if case == "ties" else 0.02
    )
    assert torch.stack(found).mean(0).min() > 0.785


def test_one_threshold_covers_the_rejected_rows_too_seldom():
    rows, new = honest(8000), honest(8000)
    rule, selector = ts.Conformal(scores.LAC(), 0.2), ts.Selector(accept_rate=0.5)
    assert (
        ts.SetClassifier(None, rule, selector=selector, loss="top1").fit(rows).evaluate(new).rejected_coverage
        < 0.78
    )
    assert triage().fit(rows).evaluate(new).rejected_coverage == pytest.approx(0.8, abs=0.02)


def test_with_a_head_it_saves_takes_another_alpha_and_reports(in_tmp):
    rows, new = telling(4000), telling(3000)
    classifier = triage(ts.Selector(risk=0.3, delta=0.1), head=heads.Stacked(0)).fit(rows)
    assert (
        classifier.summary.head_kept
        and "Among the accepted rows, and among the rejected" in classifier.summary.text
    )
    ts.save(classifier, "p")
    assert torch.equal(ts.load("p")(new).mask, classifier(new).mask) and not classifier.drift(new).drifted
    stricter = classifier.with_alpha(0.05).evaluate(new)
    assert stricter.summary.risk == 0.3 and min(stricter.accepted_coverage, stricter.rejected_coverage) > 0.9
    ts.report.write(classifier, new, "page.html")
    page = Path("page.html").read_text("utf-8")
    assert "coverage of the rejected" in page and "By predicted class" in page


def test_a_new_selector_threshold_makes_the_sets_out_of_date():
    rows = honest(500)
    classifier = triage().fit(rows)
    classifier.selector.calibrate(torch.rand(50), torch.zeros(50))
    with pytest.raises(ts.NotCalibratedError, match="rule's threshold is out of date: the selector's"):
        classifier(rows)
    assert classifier.summary.coverage is None and classifier.calibrate(rows).summary.coverage == 0.8


def test_a_side_with_few_rows_gets_full_sets():
    rows = honest(90)
    with pytest.warns(UserWarning, match="on each side, and the rejected rows were fewer"):
        found = triage(ts.Selector(accept_rate=0.9), alpha=0.05).fit(rows)(rows)
    assert found.mask[~found.accepted].all() and not found.mask[found.accepted].all()


def test_an_uncertainty_that_depends_on_the_sets_is_refused():
    class Size(heads.Head):
        def forward(self, evidence):
            return evidence.mask.sum(1)

    for loss in (None, "miss", rewards.FBeta(1)):
        with pytest.raises(ValueError, match='use loss="top1"'):
            triage(loss=loss)
    with pytest.raises(ValueError, match="Size.. reads evidence.mask"):
        triage(head=Size()).fit(honest(200))
    with pytest.raises(ValueError, match="needs a selector"):
        ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1, by="accepted"), loss="top1")
    with pytest.raises(TypeError, match="accepted"):
        triage().fit(honest(200))(torch.zeros(1, 6), accepted=[True])


def test_evaluate_gives_each_part_with_its_interval(run, in_tmp):
    rows = honest(1000)
    classifier = triage(classes=list("abcdef")).fit(honest(500))
    found, p = classifier.evaluate(rows), classifier(rows)
    hits, top = p.mask[range(1000), rows.labels], p.probs.argmax(1)
    for side, own in {"accepted": p.accepted, "rejected": ~p.accepted}.items():
        assert found[f"{side}_coverage"] == pytest.approx(float(hits[own].double().mean()))
        assert found[f"{side}_coverage_interval"] == pytest.approx(
            list(map(float, metrics.rate_interval(hits[own].sum(), own.sum())))
        )
    assert found.mean_class_coverage == pytest.approx(
        sum(float(hits[rows.labels == k].double().mean()) for k in range(6)) / 6
    )
    risks = [float((rows.labels != k)[p.accepted & (top == k)].double().mean()) for k in range(6)]
    assert [x["risk"] for x in found.predicted_classes] == pytest.approx(risks)
    assert metrics.predicted_class_risk(p.probs, p.accepted, top != rows.labels).tolist() == pytest.approx(
        risks
    )
    ts.save(classifier, "p"), rows.save("rows.npz")
    printed = json.loads(run("evaluate p rows.npz --json"))
    assert printed == dict(found) and printed["predicted_classes"][1]["name"] == "b"
    assert "worst predicted class" in run("evaluate p rows.npz")


@pytest.mark.slow
def test_the_interval_of_the_mean_class_coverage_holds_it():
    rates, rows = torch.tensor([0.99, 0.95, 0.9, 0.6, 0.8]), torch.tensor([200, 50, 10, 5, 3])
    labels, inside = torch.repeat_interleave(rows), 0
    classifier = ts.SetClassifier(None, rewards.TopK(1))
    for _ in range(300):
        top = (labels + (torch.rand(len(labels)) > rates[labels])) % 5
        low, high = classifier.evaluate(
            ts.Outputs(logits=3 * torch.eye(5)[top], labels=labels)
        ).mean_class_coverage_interval
        inside += low <= rates.mean() <= high
    assert 0.92 < inside / 300 < 1

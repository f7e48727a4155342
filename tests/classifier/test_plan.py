"""How many rows a target needs."""

import json

import pytest
import torch

import torchsets as ts
from samples import honest
from torchsets.assessment._plan import divide


def test_the_coverage_of_one_calibration_is_within_the_margin_and_fewer_rows_fall_short():
    def outside(rows):
        missed = torch.rand(4000, rows).kthvalue((rows + 1) // 10, 1).values
        return float(((missed - 0.1).abs() > 0.03).float().mean())

    rows = ts.plan(alpha=0.1, margin=0.03, delta=0.1).rows
    assert 0.08 < outside(rows) < 0.11 and outside(int(0.8 * rows)) > 0.12
    assert (
        ts.plan(alpha=0.1, margin=0.03, delta=0.1, classes=5).rows
        == 5 * ts.plan(alpha=0.1, margin=0.03, delta=0.02).rows
    )


@pytest.mark.filterwarnings("ignore:no")
@pytest.mark.parametrize("classes", [1, 3])
def test_the_planned_rows_give_a_certificate_and_half_of_them_often_do_not(classes):
    def success(rows):
        found = []
        for seed in range(100):
            s, predicted = torch.rand(rows), torch.arange(rows) % classes
            selector = ts.Selector(risk=0.2, delta=0.05, seed=seed, by="class" if classes > 1 else None)
            selector.calibrate(s, (torch.rand(rows) < 0.1) | (s > 0.5), predicted=predicted)
            found.append((selector.threshold >= 0.4).float().mean())
        return sum(found) / 100

    rows = ts.plan(risk=0.2, classes=classes).rows
    assert success(rows) > 0.8 > success(rows // 2)


def test_the_command(run, refused):
    assert "59 accepted rows" in run("plan --risk 0.05 --margin 0.05")
    found = json.loads(run("plan --alpha 0.1 --risk 0.2 --json"))
    assert found["rows"] == ts.plan(risk=0.2).rows + ts.plan(alpha=0.1, classes=2).rows
    refused("plan", "give alpha")
    refused("plan --risk 0.05 --margin 0.06", "margin must")
    refused("plan --alpha 0.1 --margin 0.00001", "limit of a plan")
    refused("plan --risk 0.0001", "limit of a plan")


def test_what_some_labels_can_promise(run):
    found = ts.plan(labels=854)
    assert found.rows == 854 and found.margin == pytest.approx(0.02, abs=0.002)
    assert ts.plan(labels=100).risk is None and 0.1 <= found.risk <= 0.2
    assert "each holds every class" in ts.plan(labels=80, classes=10).text
    assert "too few" in run("plan --labels 100 --risk 0.05")
    with pytest.raises(TypeError, match="margin follows"):
        ts.plan(labels=100, margin=0.1)


def test_no_threshold_is_left_short_while_another_part_has_rows_to_spare():
    weights, fewest = {"head": 4, "rule": 1, "selector": 1}, {"rule": 9, "selector": 59}
    for count in range(78, 850, 7):
        sizes = divide(count, weights, fewest)
        assert sum(sizes.values()) == count and sizes["head"] >= 10
        assert all(sizes[name] >= rows for name, rows in fewest.items())
    assert divide(900, weights, fewest) == weights
    assert divide(900, {"rule": 30, "selector": 1}, {"rule": 999, "selector": 59})["selector"] == 141


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_and_auto_divide_by_need_unless_the_split_is_the_users():
    def fitted(**more):
        parts = {"selector": ts.Selector(risk=0.05), "stages": [ts.stages.Affine()], "loss": "top1"}
        return ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1), **parts, **more).fit(rows)

    rows = honest(300)
    used = (classifier := fitted()).summary.rows
    assert used["selector"] >= 141 and used["rule"] >= 21 and sum(used.values()) == 300
    threshold = classifier.rule.threshold.clone()
    assert classifier.calibrate(rows).summary.rows == used and classifier.rule.threshold.equal(threshold)
    assert fitted(split={"stage": 4, "rule": 1, "selector": 1}).summary.rows["selector"] == 50
    assert ts.auto(None, rows[:77], alpha=0.1, risk=0.05).summary.rows == {"rule": 18, "selector": 59}

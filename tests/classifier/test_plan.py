"""How many rows a target needs."""

import json

import pytest
import torch

import torchsets as ts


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

import copy
import math

import numpy as np
import pytest
import torch

import torchsets as ts
from samples import draw, same_state, votes
from torchsets import metrics, rewards, scores

TAXONOMY = ts.Taxonomy.from_blocks([0, 1, 0, 2, 1, 0])
SCORES = [scores.LAC(), scores.Composite(TAXONOMY, 0.25)]


def ladder(rows):
    """Two classes, whose true-class probabilities are 1/256, 2/256, … in random order."""
    p = (torch.randperm(rows) + 1) / 256
    return torch.column_stack([p, 1 - p]), torch.zeros(rows, dtype=torch.long)


def lac(alpha=0.1):
    return ts.Conformal(scores.LAC(), alpha)


@pytest.mark.parametrize(
    ("rows", "alpha", "rank"),
    [(9, 0.1, 1), (18, 0.1, 1), (19, 0.1, 2), (149, 0.18, 27), (99, 0.29, 29), (99, np.float32(0.7), 70)],
)
def test_the_rank_is_exact(rows, alpha, rank):
    assert lac(alpha).calibrate(*ladder(rows)).threshold == rank / 256


def test_too_few_rows_give_full_sets():
    with pytest.warns(UserWarning, match="at least 9 rows"):
        rule = lac().calibrate(*ladder(8))
    assert rule.threshold == -math.inf and rule([[1.0, 0.0]]).all()


@pytest.mark.parametrize("score", SCORES)
def test_coverage_by_simulation(score):
    # With 12 rows the rank is 2, so coverage is 11/13. A rank off by one moves it by 0.077.
    probs = (2 * torch.randn(600, 62, 6)).softmax(2)
    covered = []
    for p in probs:
        y = draw(p)
        covered.append(metrics.coverage(ts.Conformal(score, 0.2).calibrate(p[:12], y[:12])(p[12:]), y[12:]))
    assert torch.stack(covered).mean() == pytest.approx(11 / 13, abs=0.015)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("first", [torch.float32, torch.float64])
@pytest.mark.parametrize("then", [torch.float32, torch.float64])
def test_tied_votes_stay_covered(score, first, then, device):
    probs = votes(400, dtype=torch.float64)
    labels = draw(probs)
    for alpha in (0.05, 0.1, 0.2, 0.35, 0.5):
        rule = ts.Conformal(score, alpha).calibrate(probs.to(first), labels)
        sets = torch.cat([rule(batch) for batch in probs.to(device, then).split(33)])
        assert metrics.coverage(sets, labels) >= 1 - alpha


def test_a_class_without_rows_changes_nothing():
    probs, labels = ladder(50)
    padded = torch.nn.functional.pad(probs, (0, 1))
    assert lac().calibrate(padded, labels).threshold == lac().calibrate(probs, labels).threshold


@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.tolist,
        lambda y: y[:, None],
        lambda y: y.to(torch.uint8),
        *(lambda y, kind=kind: y.numpy().astype(kind) for kind in ["i1", "u2", "u4", "u8", ">i4"]),
    ],
)
def test_labels_in_any_form(form):
    probs = torch.randn(40, 6).softmax(1)
    labels = draw(probs)
    assert lac().calibrate(probs, form(labels)).threshold == lac().calibrate(probs, labels).threshold


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2, 3], r"0\.\.2 for 3 classes, got 1\.\.3"),
        ([0, -1, 2], r"got -1\.\.2"),
        (["a", "b", "c"], "got strings"),
        ([0, 1], r"\[3\]; got \[2\]"),
        ([0.0, 1.5, 2.0], "must be integers"),
        (torch.eye(3).long(), r"got \[3, 3\]"),
    ],
)
def test_bad_labels_leave_the_calibration(labels, message):
    rule = lac().calibrate(*ladder(20))
    before = copy.deepcopy(rule.state_dict())
    with pytest.raises((ValueError, TypeError), match=f"labels .*{message}"):
        rule.calibrate(torch.eye(3), labels)
    assert same_state(rule.state_dict(), before)


@pytest.mark.parametrize("alpha", [0, 1, 10, -0.1, math.nan])
def test_bad_alpha(alpha):
    with pytest.raises(ValueError, match=r"alpha must lie in \(0, 1\)"):
        lac(alpha)


def test_refusals():
    with pytest.raises(ValueError, match="no rows"):
        lac().calibrate(torch.empty(0, 3), [])
    with pytest.raises(ts.NotCalibratedError, match="call calibrate"):
        lac()(torch.eye(3))
    with pytest.raises(ValueError, match="got 3 classes, but the calibration has 2"):
        lac().calibrate(*ladder(20))(torch.eye(3))
    with pytest.raises(TypeError, match="score must be an instance"):
        ts.Conformal(scores.LAC, 0.1)
    with pytest.raises(TypeError, match="not a reward"):
        ts.Conformal(rewards.TopK(1), 0.1).calibrate(*ladder(20))
    with pytest.raises(AttributeError, match="alpha cannot be changed"):
        lac().alpha = 0.2


def test_own_score():
    class Relative(scores.Score):
        def forward(self, probs):
            return probs / probs.amin(1, keepdim=True)

    rule = ts.Conformal(Relative(), 0.1).calibrate(*ladder(20))
    assert rule.threshold == 1
    with pytest.raises(ValueError, match="Relative is NaN in row 1"):
        rule([[0.5, 0.5], [1, 0]])


def test_the_second_calibration_replaces_the_first():
    assert lac().calibrate(*ladder(200)).calibrate(*ladder(9)).threshold == 1 / 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_threshold_keeps_its_precision(dtype, device):
    probs = torch.randn(50, 6, dtype=dtype).softmax(1)
    rule, fresh = lac().calibrate(probs, draw(probs)), lac().to(device)
    fresh.load_state_dict(rule.state_dict())
    fresh.half()
    assert (fresh.threshold.dtype, fresh.threshold.device) == (dtype, device)
    assert fresh.threshold.item() == rule.threshold.item()
    assert torch.equal(fresh(probs), rule(probs))


@pytest.mark.parametrize(
    ("other", "message"),
    [(lac(0.2), "alpha was 0.1 and is now 0.2"), (ts.Conformal(SCORES[1], 0.1), "was scores.LAC")],
)
def test_state_does_not_load_under_other_settings(other, message):
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(lac().calibrate(*ladder(20)).state_dict())
    assert other.threshold.isnan()

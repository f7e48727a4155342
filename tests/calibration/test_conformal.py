import copy
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import torchsets as ts
from samples import draw, every_score, same_state, votes
from torchsets import metrics, rewards, scores

TAXONOMY = ts.Taxonomy.from_blocks([0, 1, 0, 2, 1, 0])
SCORES = every_score(TAXONOMY)
WITHOUT_TIES = [
    *SCORES[:2],
    scores.APS(randomized=True),
    scores.RAPS(0.05, 1, randomized=True),
    scores.SAPS(0.2, randomized=True),
]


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


@pytest.mark.parametrize("score", WITHOUT_TIES)
@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("rows", "alpha", "delta"), [(29, 0.1, 0.05), (200, 0.1, 0.05), (77, 0.3, 0.5), (2, 0.5, 0.25)]
)
def test_the_rank_with_delta(rows, alpha, delta):
    a = Fraction(str(alpha))
    tail = [sum(math.comb(rows, k) * a**k * (1 - a) ** (rows - k) for k in range(j)) for j in range(rows + 1)]
    rank = max(j for j in range(rows + 1) if tail[j] <= Fraction(str(delta)))
    assert ts.Conformal(scores.LAC(), alpha, delta=delta).calibrate(*ladder(rows)).threshold == rank / 256


@pytest.mark.slow
def test_delta_by_simulation():
    # Uniform scores make a calibration's coverage 1 − threshold. With 20 rows the rank is 2, and a share
    # 0.069 of calibrations falls short. Ranks 1 and 3 would give 0.012 and 0.206.
    rule, labels = ts.Conformal(scores.LAC(), 0.2, delta=0.1), [0] * 20
    short = [
        rule.calibrate(torch.column_stack([p, 1 - p]), labels).threshold > 0.2 for p in torch.rand(600, 20)
    ]
    assert sum(short) / 600 == pytest.approx(0.069, abs=0.03)
    with pytest.warns(UserWarning, match="alpha=0.1 with delta=0.05 needs at least 29 rows"):
        assert ts.Conformal(scores.LAC(), 0.1, delta=0.05).calibrate(*ladder(28)).threshold == -math.inf


def test_non_empty_adds_the_best_class_to_empty_sets_alone():
    probs = torch.randn(300, 6).softmax(1)
    labels = draw(probs)
    plain, full = (
        ts.Conformal(SCORES[1], 0.7, non_empty=flag).calibrate(probs, labels)(probs) for flag in (False, True)
    )
    empty = ~plain.any(1)
    assert empty.any() and torch.equal(full[~empty], plain[~empty])
    assert torch.equal(full[empty].nonzero()[:, 1], SCORES[1](probs[empty]).argmax(1))


@pytest.mark.parametrize("by", [None, "class", TAXONOMY])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_p_values_and_a_new_alpha(by, dtype, device):
    probs, new = votes(299, dtype=torch.float64).to(device), votes(20, dtype=dtype).to(device)
    labels, score = draw(probs), scores.APS()
    rule = ts.Conformal(score, 0.1, by=by).calibrate(probs, labels)
    groups = {None: [0] * 6, "class": range(6), TAXONOMY: TAXONOMY.blocks.tolist()}[by]
    true, p_values = score(probs.to(dtype))[range(299), labels], rule.p_values(new)
    for i in range(6):
        own = true[[groups[y] == groups[i] for y in labels.tolist()]]
        assert p_values[:, i].tolist() == [
            (1 + int((own <= s).sum())) / (len(own) + 1) for s in score(new)[:, i]
        ]
    for alpha in (0.05, 0.1, 0.29, 0.5):
        other = rule.with_alpha(alpha)
        assert torch.equal(other(new), p_values > alpha)
        assert same_state(
            other.state_dict(), ts.Conformal(score, alpha, by=by).calibrate(probs, labels).state_dict()
        )
    assert rule.alpha == 0.1 and torch.equal(rule(new), p_values > 0.1)


@pytest.mark.slow
def test_bursts_by_simulation():
    # 12 bursts of 10 equal rows give the rank 2 of 12. Counted as 120 rows, they would cover 10/13.
    rule, units = lac(0.2), [f"burst {row // 10}" for row in range(120)]
    covered = [
        1 - rule.calibrate(torch.column_stack([p, 1 - p]), [0] * 120, units=units).threshold
        for p in torch.rand(300, 12).repeat_interleave(10, 1)
    ]
    assert torch.stack(covered).mean() == pytest.approx(11 / 13, abs=0.02)


class Noise(scores.Score):
    """A score that knows nothing. The best of many looks good only on the rows that chose it."""

    def __init__(self, frequency):
        super().__init__()
        self.frequency = frequency

    def forward(self, probs):
        return (self.frequency * probs).sin()


def test_tuning_keeps_the_guarantee():
    # 12 of the 24 rows set the threshold, so coverage is 11/13. It is 0.7 if the same 12 choose the score.
    rule = ts.Conformal(ts.Tuned([Noise(1000 + 37 * k) for k in range(8)]), 0.2, tuning=0.5)
    covered = []
    for p in torch.randn(250, 124, 6).softmax(2):
        y = draw(p)
        covered.append(metrics.coverage(rule.calibrate(p[:24], y[:24])(p[24:]), y[24:]))
    assert torch.stack(covered).mean() == pytest.approx(11 / 13, abs=0.02)


def test_tuning_chooses_by_size_or_by_reward():
    probs = (2 * torch.randn(4000, 6)).softmax(1)
    labels, candidates = draw(probs), [Noise(1000), scores.Composite(TAXONOMY, 0), scores.LAC()]
    rule = ts.Conformal(ts.Tuned(candidates), 0.1).calibrate(probs, labels)
    assert rule.chosen_score is candidates[2] and rule.counts.tolist() == [2800]
    fresh = ts.Conformal(ts.Tuned(candidates), 0.1)
    fresh.load_state_dict(rule.state_dict())
    assert torch.equal(fresh(probs), rule(probs))
    in_block = ts.Tuned(candidates, reward=rewards.Composite(TAXONOMY, 0, 1))
    assert ts.Conformal(in_block, 0.1).calibrate(probs, labels).chosen_score is candidates[1]
    for call, message in [
        (lambda: ts.Tuned([]), "one or more scores"),
        (lambda: ts.Tuned([scores.LAC]), "each candidate must be an instance"),
        (lambda: rule.calibrate(probs[:1], labels[:1]), "too few to set tuning"),
        (lambda: ts.AverageSize(in_block, 2).calibrate(probs), "score of a conformal rule"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert torch.equal(fresh(probs), rule(probs))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("size", [1.15, 2, 3.5])
def test_average_size_takes_the_lowest_score_that_fits(score, size, device):
    probs = votes(100, trees=50, dtype=torch.float64).to(device)
    values = score(probs)
    rule = ts.AverageSize(score, size).calibrate(probs)
    assert rule.threshold == min(t for t in values.unique() if (values >= t).sum() <= round(100 * size))
    assert metrics.mean_size(rule(probs)) <= size and metrics.mean_size(rule(probs.float())) <= size


def test_average_size_at_its_ends():
    probs = votes(20)
    assert ts.AverageSize(scores.LAC(), 6).calibrate(probs)(probs).all()
    with pytest.warns(UserWarning, match="every set is empty"):
        assert not ts.AverageSize(scores.APS(), 0.5).calibrate(probs)(probs).any()
    with pytest.raises(ValueError, match="infinite"):
        ts.AverageSize(SCORES[1], 0.5).calibrate(torch.eye(6))
    unlabelled = ts.Outputs(probs=probs, units=torch.arange(20) // 2)
    summary = (
        ts.SetClassifier(None, ts.AverageSize(scores.LAC(), 2), outputs="probs").calibrate(unlabelled).summary
    )
    assert summary.rows == {"rule": 10} and summary.coverage is None

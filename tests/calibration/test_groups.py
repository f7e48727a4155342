"""Guarantees within groups, under a shift, across covariates and for several labels, each by simulation.

Most have 12 rows and α = 0.2 for each threshold: the rank is 2, coverage is 11/13, and a rank off by one
moves it by 0.077. Where scores are uniform, a calibration's coverage is exactly 1 − threshold.
"""

import math
from fractions import Fraction

import pytest
import torch

import torchsets as ts
from samples import draw, tagged, votes
from torchsets import metrics, multilabel, scores

LAC = scores.LAC()


def with_true_probs(p, labels, classes):
    probs = ((1 - p) / (classes - 1))[:, None].repeat(1, classes)
    probs[range(len(p)), labels] = p
    return probs


@pytest.mark.parametrize(
    ("by", "labels"),
    [
        ("class", [0, 1, 2, 3] * 12),
        (ts.Taxonomy.from_blocks([5, 2, 5, 2]), [0, 1, 2, 3] * 6),
        ([7, -1, 7, -1], [0, 1, 2, 3] * 6),
    ],
)
def test_each_group_of_classes_is_covered(by, labels):
    rule, scale = ts.Conformal(LAC, 0.2, by=by), torch.tensor([1, 0.2, 1, 0.2])
    thresholds = [
        rule.calibrate(with_true_probs(u * scale[labels], labels, 4), labels).threshold
        for u in torch.rand(300, len(labels))
    ]
    assert (1 - torch.stack(thresholds).mean(0) / scale).tolist() == pytest.approx([11 / 13] * 4, abs=0.02)


def test_each_group_of_rows_is_covered(device):
    rule, group = ts.Conformal(LAC, 0.2, by="group"), torch.tensor([40, -3] * 12, device=device)
    new = (torch.arange(400, device=device) + 0.5) / 400
    covered = []
    for u in torch.rand(300, 24, device=device):
        rule.calibrate(with_true_probs(u * torch.where(group > 0, 1, 0.2), 0, 2), [0] * 24, group=group)
        sets = rule(
            with_true_probs(torch.cat([new, 0.2 * new]), 0, 2), group=group[:2].repeat_interleave(400)
        )
        covered.append(metrics.group_coverage(sets, [0] * 800, torch.arange(800) // 400))
    assert torch.stack(covered).mean(0).tolist() == pytest.approx([11 / 13] * 2, abs=0.02)
    with pytest.warns(UserWarning, match="group 7 had no calibration rows"):
        assert rule([[1, 0], [1, 0]], group=[7, 40]).tolist() == [[True, True], [True, False]]
    with pytest.raises(TypeError, match="takes group= as values per row, got none"):
        rule([[1, 0]])


def test_a_class_without_rows_is_always_in_the_set():
    labels = [0, 2] * 20
    with pytest.warns(UserWarning, match=r'the classes 1, 3 have fewer.*min_rows.*by="cluster"'):
        rule = ts.Conformal(LAC, 0.1, by="class").calibrate(
            with_true_probs(torch.rand(40), labels, 4), labels
        )
    assert rule([[1, 0, 0, 0]]).tolist() == [[True, True, False, True]]
    assert "too few rows" in str(ts.SetClassifier(None, rule).summary)


def test_the_pool_of_small_classes():
    labels = [0] * 30 + [1] * 10 + [2] * 5 + [3] * 4
    p = torch.rand(49)
    rule = ts.Conformal(LAC, 0.2, by="class", min_rows=10).calibrate(with_true_probs(p, labels, 5), labels)
    pool = p[30:].kthvalue(4).values
    assert rule.threshold.tolist() == [
        p[:30].kthvalue(6).values,
        p[30:40].kthvalue(2).values,
        pool,
        pool,
        pool,
    ]
    by_row = ts.Conformal(LAC, 0.2, by="group", min_rows=10)
    by_row.calibrate(with_true_probs(p, 0, 2), [0] * 49, group=labels)
    assert torch.equal(by_row.threshold, rule.threshold)


@pytest.mark.filterwarnings("ignore:alpha=0.25 needs")
def test_the_pool_is_covered_although_the_rows_choose_it():
    # Ten hard classes lie near the limit, and 300 easy ones far below it. Pooling only the rows of classes
    # below the limit leaves out most hard rows, and covers the pooled classes 0.62 of the time.
    shares = torch.tensor([0.06] * 10 + [0.4 / 300] * 300)
    floor = torch.tensor([0.0] * 10 + [0.5] * 300)
    rule, covered, pooled = ts.Conformal(LAC, 0.25, by="class", min_rows=2), 0, 0
    for _ in range(400):
        labels = torch.multinomial(shares, 30, replacement=True)
        rule.calibrate(with_true_probs(floor[labels] + torch.rand(30) / 2, labels, 310), labels)
        small = labels.bincount(minlength=310) < 2
        covered += (shares * (1 - 2 * (rule.threshold - floor)).clamp(0, 1))[small].sum()
        pooled += shares[small].sum()
    assert 0.74 < covered / pooled < 0.8


def test_clusters_join_classes_of_like_difficulty():
    labels = torch.cat([torch.arange(8).repeat(200), torch.tensor([8, 9]).repeat(10)])
    scale = torch.tensor([1, 0.1] * 4 + [0.5] * 2)
    rule = ts.Conformal(LAC, 0.2, by="cluster", clusters=2, min_rows=20)
    rule.calibrate(with_true_probs(torch.rand(1620) * scale[labels], labels, 10), labels)
    assert rule.threshold.tolist() == [*rule.threshold[:2].tolist() * 4, *[rule.threshold[8].item()] * 2]
    assert (rule.threshold / scale)[:2].tolist() == pytest.approx([0.2, 0.2], abs=0.05)


@pytest.mark.filterwarnings("ignore:alpha=0.2 needs")
def test_each_cluster_is_covered():
    # All classes are alike, so the clusters are noise, which their own rows would mistake for signal.
    rule, excess = ts.Conformal(LAC, 0.2, by="cluster", min_rows=1, tuning=0.5), []
    for _ in range(300):
        labels = torch.randint(4, (48,))
        rule.calibrate(with_true_probs(torch.rand(48), labels, 4), labels)
        rows = rule.counts[rule.groups]
        assert rule.counts.sum() == 24
        excess.append((rule.threshold.clamp(min=0) - (rows + 1) // 5 / (rows + 1))[rule.groups.argmax()])
    assert torch.stack(excess).mean() == pytest.approx(0, abs=0.015)


def test_equal_weights_change_nothing(device):
    probs = votes(99).to(device)
    labels = draw(probs)
    for alpha in (0.07, 0.29, 0.5):
        plain = ts.Conformal(LAC, alpha).calibrate(probs, labels)
        by_row = ts.WeightedConformal(LAC, 0.1).calibrate(probs, labels, weight=[0.1] * 99).with_alpha(alpha)
        by_class = ts.WeightedConformal(LAC, alpha, class_weights=[0.3] * 6).calibrate(probs, labels)
        assert torch.equal(by_row(probs, weight=[0.1] * 99), plain(probs))
        assert torch.equal(by_class.p_values(probs), plain.p_values(probs))


def test_the_new_rows_weight_lies_at_minus_infinity():
    rule = ts.WeightedConformal(LAC, 0.4)
    rule.calibrate(with_true_probs(torch.tensor([0.2, 0.4, 0.6, 0.8]), 0, 2), [0] * 4, weight=[1, 1, 2, 4])
    p_values = rule.p_values([[0.1, 0.9], [0.4, 0.6], [0.1, 0.9]], weight=[2, 2, 8])
    assert p_values.flatten().tolist() == pytest.approx([0.2, 1, 0.4, 0.6, 0.5, 1])


@pytest.mark.parametrize("by_class", [False, True])
def test_a_known_shift_is_covered(by_class):
    # Hard rows go from 30% to 60%. Weighted ranks fall between the steps, so coverage is a little above 0.8:
    # without the new row's own weight it is 0.77.
    weights = torch.tensor([0.4 / 0.7, 0.6 / 0.3])
    rule, covered = ts.WeightedConformal(LAC, 0.2, class_weights=weights if by_class else None), []

    def rows(count, share):
        hard = (torch.rand(count) < share).long()
        probs = with_true_probs((torch.rand(count) + 1 - hard) / 2, hard, 2)
        return probs, hard, {} if by_class else {"weight": weights[hard]}

    for _ in range(500):
        (probs, labels, old), (new_probs, new_labels, new) = rows(30, 0.3), rows(100, 0.6)
        covered.append(metrics.coverage(rule.calibrate(probs, labels, **old)(new_probs, **new), new_labels))
    assert 0.8 < torch.stack(covered).mean() < 0.85


def by_covariate(rows):
    x = torch.rand(rows)
    return with_true_probs(torch.rand(rows) * (-3 * x).exp(), 0, 2), [0] * rows, x


def test_a_covariate_evens_out_the_coverage(device):
    (probs, labels, x), (new, new_labels, new_x) = by_covariate(3000), by_covariate(8000)
    rule = ts.CovariateConformal(LAC, 0.2, log=True).calibrate(probs.to(device), labels, covariates=x)
    assert rule.coefficients.item() == pytest.approx(-3, abs=0.5)
    even, plain = rule(new.to(device), covariates=new_x), ts.Conformal(LAC, 0.2).calibrate(probs, labels)(new)
    quarters = (4 * new_x).long()
    assert metrics.group_coverage(even, new_labels, quarters).tolist() == pytest.approx([0.8] * 4, abs=0.05)
    assert metrics.group_coverage(plain, new_labels, quarters)[3] < 0.65
    assert torch.equal(rule.p_values(new.to(device), covariates=new_x) > 0.2, even)


def test_the_regression_has_the_least_pinball_loss():
    x, p = torch.randn(16, 1).double(), torch.rand(16).double()
    rule = ts.CovariateConformal(LAC, 0.3, tuning=0.5)
    rule.calibrate(with_true_probs(p, 0, 2), [0] * 16, covariates=torch.column_stack([x, torch.ones(16)]))
    tuning = rule._tuning_rows(torch.zeros(16))
    x, p = x[tuning, 0], p[tuning]

    def loss(slope):
        residuals = (p - slope * x)[:, None] - (p - slope * x)
        return torch.maximum(0.3 * residuals, -0.7 * residuals).sum(0).min().item()

    # An optimal line passes through two of the points.
    best = min(loss((p[i] - p[j]) / (x[i] - x[j])) for i in range(8) for j in range(i))
    assert loss(rule.coefficients[0]) == pytest.approx(best) and rule.coefficients[1] == 0


@pytest.mark.slow
def test_a_useless_regression_keeps_the_guarantee():
    rule, covered = ts.CovariateConformal(LAC, 0.2, tuning=0.5), []
    for p, x in zip(torch.rand(250, 124), torch.randn(250, 124, 8), strict=True):
        probs = with_true_probs(p, 0, 2)
        rule.calibrate(probs[:24], [0] * 24, covariates=x[:24])
        covered.append(rule(probs[24:], covariates=x[24:])[:, 0].double().mean())
    assert torch.stack(covered).mean() == pytest.approx(11 / 13, abs=0.02)


@pytest.mark.parametrize("control", ["all", "share"])
@pytest.mark.parametrize("alpha", [0.05, 0.2, 0.35, 0.99])
def test_the_multilabel_threshold_is_the_largest_that_fits(control, alpha, device):
    q = torch.randint(11, (39, 4), device=device) / 10
    labels = torch.rand_like(q) < q / 2

    def fits(t):
        shares = [
            Fraction(int((y & (row < t)).sum()), max(int(y.sum()), 1))
            for row, y in zip(q, labels, strict=True)
        ]
        return 1 + sum(map(math.ceil, shares) if control == "all" else shares) <= Fraction(str(alpha)) * 40

    rule = multilabel.Conformal(alpha, control=control).calibrate(q, labels)
    assert rule.threshold == max(t for t in [*q.unique(), math.inf] if fits(t))
    assert torch.equal(rule(q.double()), q >= rule.threshold)


@pytest.mark.parametrize(("control", "low", "high"), [("all", 0.135, 0.175), ("share", 0.12, 0.2)])
@pytest.mark.slow
def test_several_labels_by_simulation(control, low, high):
    # For "share", leaving out the 1 that stands for the new row would miss 0.23.
    classifier = ts.SetClassifier(None, multilabel.Conformal(0.2, control=control), outputs="multilabel")
    results = [classifier.calibrate(tagged(12)).evaluate(tagged(100)) for _ in range(300)]
    assert low < sum(1 - r.coverage if control == "all" else r.missed_share for r in results) / 300 < high
    assert classifier.summary.coverage == {"all": 0.8, "share": None}[control]
    with pytest.warns(UserWarning, match="at least 4 rows"):
        assert classifier.calibrate(tagged(3))(torch.randn(2, 6)).mask.all()


ROWS = votes(40), [0, 1] * 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.Conformal(LAC, 0.1, by="classes"), "by must be"),
        (lambda: ts.Conformal(LAC, 0.1, by=[0.5, 1]), "by must be integers"),
        (lambda: ts.Conformal(LAC, 0.1, by=ts.Taxonomy.from_paths(["a/b/c", "d"])), r"\.cut"),
        (lambda: ts.Conformal(LAC, 0.1, by=[0, 1]).calibrate(*ROWS), "got 6 classes, but `by` has 2"),
        (lambda: ts.Conformal(LAC, 0.1, min_rows=5), "needs by="),
        (lambda: ts.Conformal(LAC, 0.1, by="class", clusters=5), "needs by='cluster'"),
        (lambda: ts.Conformal(LAC, 0.1, by="class", min_rows=5, delta=0.1), "delta cannot be promised"),
        (lambda: ts.Conformal(LAC, 0.1, delta=1), "delta must lie in"),
        (lambda: ts.Conformal(LAC, 0.1).calibrate(*ROWS, weight=[1] * 40), r"takes nothing .* \['weight'\]"),
        (lambda: ts.Conformal(LAC, 0.7).calibrate(*ROWS).with_alpha(10), "alpha must lie in"),
        (lambda: ts.Conformal(LAC, 0.1).with_alpha(0.2), "call calibrate"),
        (lambda: ts.WeightedConformal(LAC, 0.1).calibrate(*ROWS), "takes weight="),
        (lambda: ts.WeightedConformal(LAC, 0.1).calibrate(*ROWS, weight=[0] * 40), "the weight 0"),
        (lambda: ts.WeightedConformal(LAC, 0.1).calibrate(*ROWS, weight=[-1] * 40), "must not be negative"),
        (
            lambda: ts.WeightedConformal(LAC, 0.1, class_weights=[1, 2]).calibrate(*ROWS),
            "class_weights has 2",
        ),
        (
            lambda: ts.CovariateConformal(LAC, 0.1).calibrate(*ROWS, covariates=[math.nan] * 40),
            "must be finite",
        ),
        (
            lambda: ts.CovariateConformal(LAC, 0.1).calibrate(*ROWS, covariates=torch.ones(40, 999)),
            "1 to 256",
        ),
        (
            lambda: ts.CovariateConformal(scores.SAPS(1), 0.1, log=True).calibrate(
                *ROWS, covariates=range(40)
            ),
            "log=False",
        ),
        (
            lambda: ts.CovariateConformal(LAC, 0.1).calibrate(*ROWS, covariates=range(40))(
                ROWS[0], covariates=ROWS[0]
            ),
            "got 6 covariates a row, but the calibration had 1",
        ),
        (lambda: multilabel.Conformal(0.1, control="recall"), "control must be"),
        (lambda: multilabel.Conformal(0.1)(ROWS[0]), "call calibrate"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

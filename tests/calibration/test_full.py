import math

import pytest
import torch
from torch.nn import functional as F

from torchsets._core.errors import TooFewRowsWarning
from torchsets.calibration import FullConformal


def blobs(rows, classes=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    return 1.5 * torch.eye(6)[labels] + torch.randn(rows, 6, generator=generator), labels


def by_refitting(features, labels, new, classes, rank):
    """One regression for each candidate label and each row that is left out."""
    x = F.normalize(torch.cat([features, new[None]]).double())
    kernel, found = 2 - (2 + 1e-8 - 2 * x @ x.T).sqrt(), []
    kernel.fill_diagonal_(2 - 1e-4 + 0.003)
    for label in range(classes):
        y, scores = F.one_hot(torch.cat([labels, torch.tensor([label])]), classes).double(), []
        for row in range(len(x)):
            rest = torch.arange(len(x)) != row
            predicted = kernel[row, rest] @ torch.linalg.solve(kernel[rest][:, rest], y[rest])
            scores.append(float((10 * predicted).log_softmax(0) @ y[row]))
        found.append(sum(score <= scores[-1] + 1e-5 for score in scores[:-1]) >= rank)
    return found


@pytest.mark.parametrize("alpha", [0.2, 0.6])
@pytest.mark.parametrize("tied", [False, True])
def test_the_sets_are_those_of_refitting_for_every_label(alpha, tied):
    x, y = blobs(27)
    x = x[:, :2].sign() * (x[:, :2].abs() > 0.7) if tied else x  # Few distinct rows, and some are all zeros.
    rule = FullConformal(alpha).calibrate(x[:19], y[:19], classes=5)  # No row has the last class.
    expected = [by_refitting(x[:19], y[:19], new, 5, round(20 * alpha)) for new in x[19:]]
    assert rule(x[19:]).tolist() == expected
    assert 0 < sum(map(sum, expected)) < 40


def test_its_own_rows_are_profiled_as_if_they_were_new():
    x, y = blobs(12)
    found = FullConformal(0.25).calibrate(x, y, 4)._predict(x, are_own=True)[1]
    others = ~torch.eye(12, dtype=torch.bool)
    assert found.tolist() == [
        by_refitting(x[rest], y[rest], row, 4, 3) for rest, row in zip(others, x, strict=True)
    ]


@pytest.mark.parametrize("tied", [False, True])
def test_of_any_rows_at_most_alpha_are_missed_when_each_is_the_new_one(tied):
    """That is the guarantee itself, with no sampling error."""
    for seed in range(5):
        x, y = blobs(30, seed=seed)
        x, missed = x[:, :2].sign() if tied else x, 0
        for row, rest in enumerate(~torch.eye(30, dtype=torch.bool)):
            missed += not FullConformal(0.2).calibrate(x[rest], y[rest], 4)(x[row : row + 1])[0, y[row]]
        assert missed <= 6 if tied else missed == 6


def test_rounding_splits_no_tie_among_many_equal_rows():
    labels = torch.arange(500) % 5
    features = torch.randn(5, 9, generator=torch.Generator().manual_seed(0))
    assert FullConformal(0.99).calibrate(features[labels[:-1]], labels[:-1])(features)[4, 4]


def test_its_state_holds_only_the_rows_and_serves_any_alpha():
    x, y = blobs(90)
    rule, again = FullConformal(0.1).calibrate(x[:50], y[:50]), FullConformal(0.1)
    again.load_state_dict(rule.state_dict())
    assert max(tensor.numel() for tensor in rule.state_dict().values()) == 300
    assert again.half()(x).equal(rule(x)) and rule(x[:0]).shape == (0, 4)
    assert rule.with_alpha(0.3)(x).equal(FullConformal(0.3).calibrate(x[:50], y[:50])(x))


def test_features_that_all_point_nearly_the_same_way_do_as_well():
    x, y = blobs(400)
    plain, near, nearer = (torch.column_stack([x, torch.full((400,), z)]) for z in (0.0, 10.0, 100.0))
    sizes = [FullConformal(0.2).calibrate(f[:99], y[:99])(f[99:]).sum() for f in (plain, near, nearer)]
    assert max(sizes) < 1.15 * sizes[0]


def test_bad_or_few_rows():
    x, y = blobs(40)
    with pytest.warns(TooFewRowsWarning, match="at least 9 rows"):
        assert FullConformal(0.1).calibrate(x[:8], y[:8], 4)(x).all()
    rule = FullConformal(0.1).calibrate(x, y)
    with pytest.raises(ValueError, match="got 5 features a row, but the classes were learned from 6"):
        rule(x[:, :5])
    with pytest.raises(ValueError, match="row 0 holds NaN"):
        rule(x * math.nan)
    with pytest.raises(ValueError, match=r"labels must lie in 0\.\.2"):
        rule.calibrate(x, y, 3)

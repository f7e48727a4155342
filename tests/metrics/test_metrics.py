import itertools
import math
import statistics

import pytest
import torch

from torchsets import Taxonomy, metrics, rewards


def test_coverage_and_size(device):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 1, 1]], device=device).bool()
    assert metrics.coverage(mask, [1, 1, 0, 2]) == 0.5
    assert metrics.mean_size(mask) == 1.5


def test_aurc_is_the_mean_over_all_orders_of_the_ties(device):
    uncertainty, losses = [2, 1, 2, 3, 2, 1], [1, 0, 0, 1, 0.5, 2]
    areas = [
        statistics.mean(sum(losses[i] for i in order[:k]) / k for k in range(1, 7))
        for order in itertools.permutations(range(6))
        if [uncertainty[i] for i in order] == sorted(uncertainty)
    ]
    found = metrics.aurc(torch.tensor(uncertainty, device=device), losses)
    assert found.item() == pytest.approx(statistics.mean(areas))


def test_no_rows():
    empty = torch.empty(0, 3, dtype=torch.bool)
    for call in (
        lambda: metrics.coverage(empty, []),
        lambda: metrics.mean_size(empty),
        lambda: metrics.aurc([], []),
    ):
        with pytest.raises(ValueError, match="no rows"):
            call()


def test_coverage_by_class_block_group_and_size(device):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 1, 1], [1, 0, 0]], device=device).bool()
    labels, taxonomy, nan = [0, 0, 0, 2, 0], Taxonomy.from_blocks([2, 0, 0]), math.nan
    for found, expected in [
        (metrics.class_coverage(mask, labels), [0.5, nan, 1]),
        (metrics.block_coverage(mask, labels, taxonomy), [1, nan, 0.5]),
        (metrics.group_coverage(mask, labels, [0, 0, 1, 1, 1]), [0.5, 2 / 3]),
        (metrics.size_coverage(mask, labels), [0, 0.5, 1, 1]),
        (metrics.size_distribution(mask), [0.2, 0.4, 0.2, 0.2]),
        (metrics.coverage_gap(mask, labels, 0.1), 0.25),  # The class without rows is left out.
        (metrics.coverage_gap(mask, labels, 0.1, Taxonomy.from_blocks([0, 1, 0])), 0.3),
        (metrics.wrong_block(mask, labels, taxonomy), 0.6),
        (metrics.mean_reward(mask, labels, rewards.Linear(0), cost=[0.25] * 5), 0.25),
    ]:
        assert found.device == device and found.tolist() == pytest.approx(expected, nan_ok=True)


def test_several_labels(device):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 0]], device=device)
    labels = [[1, 0, 0], [0, 0, 0], [1, 1, 0]]
    assert metrics.coverage(mask, labels).item() == pytest.approx(2 / 3)
    assert metrics.missed_share(mask, labels).item() == pytest.approx(1 / 6)
    assert metrics.class_coverage(mask, labels).tolist() == pytest.approx([1, 0, math.nan], nan_ok=True)


def test_the_curve_and_its_points_under_ties(device):
    for order in (torch.arange(5), torch.arange(5).flip(0)):
        s, losses = torch.tensor([1, 2, 2, 2, 3], device=device)[order], torch.tensor([0, 1, 0, 0, 1])[order]
        rates, risks = metrics.risk_coverage(s, losses)
        assert rates.tolist() == [0.2, 0.4, 0.6, 0.8, 1]
        assert risks.tolist() == pytest.approx([0, 1 / 6, 2 / 9, 1 / 4, 2 / 5])
        assert metrics.excess_aurc(s, losses).item() == pytest.approx((1 / 6 + 2 / 9) / 5)
        for rate, risk in [(0.2, 0), (0.3, 1 / 9), (0.6, 2 / 9), (1, 0.4)]:
            assert metrics.risk_at(s, losses, rate).item() == pytest.approx(risk)
            assert metrics.accept_rate_at(s, losses, risk).item() == pytest.approx(rate)
    assert metrics.accept_rate_at([1, 2, 3, 4], [1, 0, 0, 0], 0.25) == 1
    assert metrics.accept_rate_at([1, 2, 3, 4], [1, 0, 0, 0], 0.2) == 0


def test_the_accepted_risk_of_each_class(device):
    accepted = torch.tensor([True, True, False, True, False], device=device)
    found = metrics.class_risk(accepted, [0, 1, 1, 2, 1], [0, 0, 0, 2, 1], 4)
    assert found.tolist() == pytest.approx([0.5, math.nan, 2, math.nan], nan_ok=True)


@pytest.mark.parametrize("bins", [1, 4, 15])
def test_measures_of_probabilities_are_their_definitions(bins, device):
    probs = torch.cat([torch.randn(60, 4).double().softmax(1), torch.eye(4), torch.full((4, 4), 0.25)])
    labels = torch.cat([torch.randint(4, (60,)), torch.arange(8) % 4])
    rows = list(zip(probs.tolist(), labels.tolist(), strict=True))
    gaps = [0.0] * bins
    for p, y in rows:
        gaps[next(b for b in range(bins) if max(p) <= (b + 1) / bins)] += max(p) - (p.index(max(p)) == y)
    expected = [
        sum(-math.log(p[y]) for p, y in rows),
        sum((q - (i == y)) ** 2 for p, y in rows for i, q in enumerate(p)),
        sum(map(abs, gaps)),
    ]
    probs = probs.to(device)
    found = [metrics.nll(probs, labels), metrics.brier(probs, labels), metrics.ece(probs, labels, bins)]
    assert [float(x) * 68 for x in found] == pytest.approx(expected)


def test_a_true_class_of_probability_zero_and_logits_for_probabilities():
    assert metrics.nll([[1.0, 0.0]], [1]) == math.inf and metrics.brier([[1.0, 0.0]], [1]) == 2
    with pytest.raises(ValueError, match="prob"):
        metrics.ece([[3.0, -1.0]], [0])


def test_augrc_is_the_mean_over_every_order_of_the_ties():
    s, losses = [0.1, 0.2, 0.2, 0.2, 0.3], [0, 1, 0, 2, 1]
    orders = [(0, *middle, 4) for middle in itertools.permutations([1, 2, 3])]
    areas = [sum(itertools.accumulate(losses[row] for row in order)) / 25 for order in orders]
    assert float(metrics.augrc(s, losses)) == pytest.approx(sum(areas) / 6)

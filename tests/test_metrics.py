import itertools
import statistics

import pytest
import torch

from torchsets import metrics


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

"""The tests draw the same rows in every run and in any order, wherever they draw them."""

import pytest
import torch

AT_IMPORT = torch.rand(3)


@pytest.fixture(scope="module")
def shared():
    return torch.rand(3)


@pytest.fixture(scope="module")
def also_shared():
    return torch.rand(3)


def test_every_draw_starts_from_the_seed(shared, also_shared):
    expected = torch.rand(3, generator=torch.Generator().manual_seed(0))
    for drawn in (AT_IMPORT, shared, also_shared, torch.rand(3)):
        assert torch.equal(drawn, expected)

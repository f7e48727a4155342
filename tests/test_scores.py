import math

import pytest
import torch

from samples import votes
from torchsets import Taxonomy, rewards, scores
from torchsets._arithmetic import row_sum, running_sum


def slow_composite(row, ids, ratio):
    result = []
    for i, p in enumerate(row):
        block = [j for j in range(len(row)) if ids[j] == ids[i]]
        cost = math.fsum(q for j, q in enumerate(row) if j not in block)
        if i != max(block, key=row.__getitem__):
            cost += ratio * math.fsum(row[j] for j in block)
        result.append(p / cost if cost else math.inf)
    return result


@pytest.mark.parametrize("ratio", [0, 0.25, 3])
@pytest.mark.parametrize("ids", [[3, 0, 3, 1, 3, 3, 0, 3, 9], [0] * 9, list(range(9))[::-1]])
def test_composite_against_its_formula(ids, ratio, device):
    probs = torch.cat(
        [votes(20, 9, dtype=torch.float64), torch.randn(20, 9).double().softmax(1), torch.eye(9)]
    )
    expected = torch.tensor([slow_composite(row, ids, ratio) for row in probs.tolist()], dtype=torch.float64)
    found = scores.Composite(Taxonomy.from_blocks(ids), ratio)(probs.to(device))
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-12, atol=0)


def test_a_score_is_the_critical_cost_of_its_reward():
    taxonomy, probs = Taxonomy.from_blocks([0, 1, 0, 2, 1, 0]), torch.randn(300, 6).double().softmax(1)
    for b in (0.03, 0.2, 0.9):
        assert torch.equal(scores.LAC()(probs) >= b, rewards.Linear(b)(probs))
        assert torch.equal(
            scores.Composite(taxonomy, 0.5)(probs) >= b, rewards.Composite(taxonomy, b / 2, b)(probs)
        )


def test_the_mass_outside_a_nearly_certain_block_is_kept():
    score = scores.Composite(Taxonomy.from_blocks([0, 0, 1]), 0)(torch.tensor([[40.0, 0, 0]]).softmax(1))
    assert score[0].tolist() == pytest.approx([math.exp(40), 1, math.exp(-40)], rel=1e-5, abs=0)


def test_scores_have_the_same_bits_in_any_batch_and_on_any_device(device):
    score = scores.Composite(Taxonomy.from_blocks(torch.randint(40, (700,))), 0.3)
    probs = torch.randn(64, 700).softmax(1)
    for size in (1, 7, 64):
        assert torch.equal(
            torch.cat([score(part) for part in probs.to(device).split(size)]).cpu(), score(probs)
        )


@pytest.mark.parametrize("width", [1, 2, 3, 8, 37])
def test_sums(width):
    x = torch.randint(100, (5, width)).float()
    before = x.clone()
    assert torch.equal(row_sum(x), x.sum(1))
    assert torch.equal(running_sum(x), x.cumsum(1))
    assert torch.equal(x, before)

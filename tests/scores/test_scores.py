import math
from functools import partial

import pytest
import torch

from samples import votes
from torchsets import Taxonomy, rewards, scores
from torchsets._core.arithmetic import row_sum, running_sum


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


TREE = Taxonomy.from_paths(["a/x/0", "b/1", "a/x/2", "a/y/z/3", "4", "a/y/z/5", "b/6"])


def rank(p, i):
    return 1 + sum(q > p[i] or (q == p[i] and j < i) for j, q in enumerate(p))


def aps(p, i):
    return 1 if p[i] == max(p) else sum(q for q in p if q <= p[i])


def ancestor(p, i):
    top = TREE.paths[p.index(max(p))]
    nodes = [{j for j, path in enumerate(TREE.paths) if path[:depth] == top[:depth]} for depth in range(5)]
    largest = max((node for node in nodes if i not in node), key=len, default=None)
    return 1 if largest is None else sum(q for j, q in enumerate(p) if j not in largest)


@pytest.mark.parametrize(
    ("score", "definition"),
    [
        (scores.APS(), aps),
        (scores.RAPS(0.1, 2), lambda p, i: aps(p, i) - 0.1 * max(rank(p, i) - 2, 0)),
        (scores.SAPS(0.2), lambda p, i: 1 if rank(p, i) == 1 else 1 - max(p) - 0.2 * (rank(p, i) - 2)),
        (scores.Ancestor(TREE), ancestor),
    ],
)
def test_against_the_definition(score, definition, device):
    ends = torch.tensor([[1 / 7] * 7, [1, *[0] * 6], [1, 1e-20, 3e-20, *[0] * 4]], dtype=torch.float64)
    probs = torch.cat([torch.randn(20, 7).double().softmax(1), votes(30, 7, dtype=torch.float64), ends])
    expected = probs.new_tensor([[definition(p, i) for i in range(7)] for p in probs.tolist()])
    found = score(probs.to(device))
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-12, atol=1e-15 * (expected.min() < 0).item())
    assert (found.amax(1) == 1).all() and score(probs[:0]).shape == (0, 7)
    assert torch.equal(torch.cat([score(row[None]) for row in probs]), found.cpu())


def test_aps_calibrates_mass_and_ancestor_gives_one_node():
    probs = (2 * torch.randn(200, 7)).double().softmax(1)
    assert torch.equal(scores.APS()(probs) >= 0.15, rewards.Mass(0.85)(probs))
    for threshold in (0.05, 0.3, 0.7):
        assert {len(names) for names in TREE.nodes(scores.Ancestor(TREE)(probs) >= threshold)} == {1}


@pytest.mark.parametrize("build", [scores.APS, partial(scores.RAPS, 0.1, 2), partial(scores.SAPS, 0.2)])
def test_randomised_scores(build, device):
    probs, state = torch.randn(500, 7).double().softmax(1).to(device), torch.get_rng_state()
    score = build(randomized=True)
    drawn, steps = score(probs), probs
    if isinstance(score, scores.SAPS):
        steps = torch.where(probs == probs.amax(1, keepdim=True), probs, 0.2)
    u = (build()(probs) - drawn) / steps
    torch.testing.assert_close(u, u[:, :1].expand_as(u))
    assert u[:, 0].quantile(u.new_tensor([0, 0.5, 1])).tolist() == pytest.approx([0, 0.5, 1], abs=0.05)
    assert u.min() >= 0 and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(torch.cat([build(randomized=True)(row[None]) for row in probs[:50]]), drawn[:50])
    assert (build(randomized=True, seed=3)(probs) != drawn).any(1).all()
    generator = torch.Generator().manual_seed(3)
    given = (build()(probs) - score(probs, generator)) / steps
    torch.testing.assert_close(given[:, 0].cpu().float(), torch.rand(500, generator=generator.manual_seed(3)))

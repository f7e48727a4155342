"""The block and tree solvers at full size, where their rewards coincide with others, and their limits."""

import math
import random

import pytest
import torch

import torchsets as ts
from samples import votes
from torchsets import Taxonomy, rewards

HALVES = Taxonomy.from_blocks([0, 0, 1, 1])
DEEP = Taxonomy.from_paths(["a/x/0", "a/x/1", "a/2", "b/3"])


def random_tree(classes):
    pick = random.Random(0).choice
    return Taxonomy.from_paths(
        (*(pick("aabc") for _ in range(pick(range(9)))), str(i)) for i in range(classes)
    )


def real(data, name, file, rows):
    probs = ts.Outputs.load(data / file).logits[rows].double().softmax(1)
    return Taxonomy.from_file(data / f"{name}_classes.txt"), probs


@pytest.fixture(params=["generated", "real"])
def blocks(request):
    if request.param == "real":
        return real(request.getfixturevalue("data"), "cifar100", "cifar100_heldout.npz", slice(500))
    return Taxonomy.from_blocks(torch.randint(8, (100,)) ** 2 // 9), (
        2 * torch.randn(100, 100)
    ).double().softmax(1)


@pytest.fixture(params=["generated", "real"])
def tree(request):
    if request.param == "real":
        return real(request.getfixturevalue("data"), "imagenet", "imagenet_sample.npz", slice(0, None, 10))
    return random_tree(1000), (3 * torch.randn(40, 1000)).double().softmax(1)


def agree(one, other, probs):
    """Both rules value both sets alike. Stored logits have ties, so the sets themselves may differ."""
    sets = one(probs), other(probs)
    values = [rule.expected_reward(mask, probs) for rule in (one, other) for mask in sets]
    for value in values[1:]:
        torch.testing.assert_close(value, values[0], atol=1e-12, rtol=0)
    assert sets[0].sum(1).max() > 1 and (sets[0] == sets[1]).all(1).double().mean() > 0.9


def composite_penalty(within, outside):
    return lambda k, j, o: within * (j - 1).clamp(min=0).double() + outside * o.double()


@pytest.mark.parametrize(("within", "outside"), [(0.02, 0.1), (0.1, 0.01), (0, 0.003)])
def test_composite_through_the_block_solver(blocks, within, outside, device):
    taxonomy, probs = blocks
    general = rewards.BlockAdditive(taxonomy, composite_penalty(within, outside))
    agree(general, rewards.Composite(taxonomy, within, outside), probs.to(device))


def test_other_rewards_through_the_block_solver(blocks, device):
    taxonomy, probs = blocks[0], blocks[1].to(device)
    width = taxonomy.blocks.bincount()
    levels = rewards.BlockMultiplicative(
        taxonomy,
        lambda k, j, o: torch.stack(
            [j + o == 1, 0.75 * ((j == width[k]) & (o == 0)), 0.25 * (j + o == 100)]
        ).amax(0),
    )
    agree(levels, rewards.Hierarchical(taxonomy, 0.75, 0.25), probs)
    agree(rewards.BlockErrors(taxonomy, lambda k, w, o, m: m / 64), rewards.Linear(1 / 64), probs)
    agree(rewards.Discounted(0.2, taxonomy, 1, max_size=100), rewards.Discounted(0.2), probs)


@pytest.mark.slow
def test_the_block_solver_on_a_thousand_classes(tree, device):
    taxonomy, probs = tree[0].cut(5), tree[1].to(device)
    composite, g = rewards.Composite(taxonomy, 0.02, 0.05), composite_penalty(0.02, 0.05)
    agree(rewards.BlockAdditive(taxonomy, g, max_size=int(composite(probs).sum(1).max())), composite, probs)
    unsure = probs[composite(probs).sum(1).argmax(), None]
    agree(rewards.BlockAdditive(taxonomy, g), composite, unsure)


@pytest.mark.parametrize("a", [0.7, 0.95])
def test_tree_discounted_at_both_ends_of_b(tree, a, device):
    taxonomy, probs = tree[0], tree[1].to(device)
    agree(rewards.TreeDiscounted(taxonomy, a, 1), rewards.Multiplicative(lambda m: a ** (m - 1)), probs)
    mild = a**0.01
    agree(rewards.TreeDiscounted(taxonomy, mild, 0), rewards.Node(taxonomy, lambda m: mild ** (m - 1)), probs)


def test_tree_constrained_at_both_ends_of_max_nodes(tree, device):
    taxonomy, probs = tree[0], tree[1].to(device)
    agree(rewards.TreeConstrained(taxonomy, 50, 1), rewards.Node(taxonomy, lambda m: m <= 50), probs)
    agree(rewards.TreeConstrained(taxonomy, 10, 10), rewards.Multiplicative(lambda m: m <= 10), probs)
    mask = rewards.TreeConstrained(taxonomy, 10, 3)(probs)
    assert mask.sum(1).max() == 10 and max(map(len, taxonomy.nodes(mask))) == 3


def test_node_on_two_levels_is_hierarchical():
    taxonomy, probs = (
        Taxonomy.from_blocks(torch.arange(100) % 20),
        (3 * torch.randn(300, 100)).double().softmax(1),
    )
    g = [{1: 1, 5: 0.75, 100: 0.25}.get(size, 0) for size in range(101)]
    agree(rewards.Node(taxonomy, g), rewards.Hierarchical(taxonomy, 0.75, 0.25), probs)


def test_a_tree_as_deep_as_the_limit():
    comb = Taxonomy.from_paths([("g",) * [0, 1, 255, 255][i] + (str(i),) for i in range(4)])
    assert comb.nodes(rewards.TreeConstrained(comb, 3, 1)([[0.4, 0.1, 0.25, 0.25]]))[0] == ["g"]


def test_the_least_probable_classes_where_a_hit_is_worth_less():
    # One class must be answered. Answering the true one costs 2, and a wrong one nothing.
    rule = rewards.BlockErrors(
        Taxonomy.from_blocks([0, 0, 0]), lambda k, w, o, m: 9 * (m != 1) + 2 * (w == 0)
    )
    assert rule([[0.5, 0.2, 0.3]]).tolist() == [[False, True, False]]


def test_g_is_tabulated_once_and_only_where_it_can_happen():
    calls = []
    rule = rewards.BlockErrors(HALVES, lambda *counts: calls.append(torch.stack(counts, 1)) or counts[3] / 8)
    asked = {tuple(row) for row in torch.cat(calls).tolist()}
    assert asked == {
        (k, w, o, w + o + hit) for k in (0, 1) for w in (0, 1) for o in (0, 1, 2) for hit in (0, 1)
    }
    calls.clear()
    ts.SetClassifier(None, rule)(torch.randn(5, 4))
    assert not calls


def test_a_table_need_only_reach_max_size():
    rule = rewards.BlockMultiplicative(HALVES, torch.ones(2, 2, 2), max_size=1)
    assert rule([[0.1, 0.2, 0.4, 0.3]]).tolist() == [[False, False, True, False]]
    with pytest.raises(ValueError, match=r"lacks g\(0, 2, 0\)"):
        rule.reward([[1, 1, 0, 0]], [0])


def test_many_classes_with_a_max_size():
    taxonomy, probs = (
        Taxonomy.from_blocks(torch.arange(20000) % 7),
        (5 * torch.randn(3, 20000)).double().softmax(1),
    )
    general = rewards.BlockAdditive(taxonomy, composite_penalty(0.02, 0.05), max_size=20)
    agree(general, rewards.Composite(taxonomy, 0.02, 0.05), probs)


def test_a_cost_matrix_settles_ties_alike_in_any_batch(device):
    rule, probs = rewards.CostMatrix(1 - torch.eye(50)), votes(200, 50).to(device)
    assert torch.equal(rule(probs), rewards.TopK(1)(probs))
    uniform = torch.full((3, 50), 0.02, dtype=torch.float64, device=device)
    assert rule(uniform)[:, 0].all()


def test_a_cost_matrix_as_the_loss():
    outputs = ts.Outputs(probs=[[0.7, 0.3], [0.9, 0.1]], labels=[0, 1])
    classifier = ts.SetClassifier(None, rewards.CostMatrix([[0, 1], [5, 0]]), outputs="probs")
    assert classifier(outputs).sets() == [[1], [0]]
    assert classifier(outputs).uncertainty.tolist() == pytest.approx([0.7, 0.5])
    assert classifier.evaluate(outputs).mean_loss == 3


def zero(*counts):
    return 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rewards.BlockAdditive(Taxonomy.from_blocks(range(20000)), zero), "max_size of at most 125"),
        (lambda: rewards.Discounted(1, Taxonomy.from_blocks([0] * 2000), 0.5, 1001), "at most 1000"),
        (lambda: rewards.TreeConstrained(random_tree(1000), 500, 500), "lower max_size or max_nodes"),
        (lambda: rewards.TreeDiscounted(random_tree(1000), 0.999, 1), "Multiplicative for b = 1"),
        (lambda: rewards.BlockAdditive(DEEP, zero), r"\.cut\(depth\)"),
        (lambda: rewards.BlockAdditive([0, 0, 1], zero), "must be a Taxonomy"),
        (lambda: rewards.BlockAdditive(HALVES, zero, 0), "max_size must be at least 1"),
        (lambda: rewards.BlockAdditive(HALVES, [0, 1, 2, 3, 4]), r"got the shape \[5\]"),
        (lambda: rewards.BlockAdditive(HALVES, torch.ones(3, 5, 5)), "a table with 2 blocks"),
        (lambda: rewards.BlockAdditive(HALVES, torch.ones(2, 6, 6)), r"counts 0\.\.4"),
        (lambda: rewards.BlockAdditive(HALVES, torch.ones(2, 2, 5)), r"lacks g\(0, 2, 0\)"),
        (lambda: rewards.BlockErrors(HALVES, torch.ones(2, 5, 5)), "4 integer tensors"),
        (lambda: rewards.BlockAdditive(HALVES, lambda k, j, o: 1 / j), r"g\(0, 0, 0\) = inf.*large cost"),
        (lambda: rewards.BlockAdditive(HALVES, lambda k, j, o: torch.ones(2)), "elementwise"),
        (lambda: rewards.BlockAdditive(HALVES, lambda k, j, o: max(j - 1, 0)), "torch.where and .clamp"),
        (lambda: rewards.Node(DEEP, lambda m: 1 if m == 1 else 0.5), "g must work on whole tensors"),
        (lambda: rewards.BlockMultiplicative(HALVES, lambda k, j, o: 1 - o), r"g\(0, 1, 2\) = -1"),
        (lambda: rewards.BlockAdditive(HALVES, zero)(torch.eye(3)), "got 3 classes, but the taxonomy has 4"),
        (lambda: rewards.BlockAdditive(HALVES, zero).reward(torch.eye(3), range(3)), "got 3 classes"),
        (lambda: rewards.Discounted(0), "p must lie in"),
        (lambda: rewards.Discounted(1, HALVES), "give within"),
        (lambda: rewards.Discounted(1, within=0.5), "give a taxonomy"),
        (lambda: rewards.Discounted(1, HALVES, 1.5), "within must lie in"),
        (lambda: rewards.Discounted(1, HALVES, 1)(torch.eye(3)), "got 3 classes"),
        (lambda: rewards.Node(DEEP, [0, 1, 1]), "got 4 classes, but g"),
        (lambda: rewards.Node(DEEP, lambda m: 2 - m), r"g\(3\) = -1"),
        (lambda: rewards.Node("classes.txt", abs), "must be a Taxonomy"),
        (lambda: rewards.Node(DEEP, abs)(torch.eye(5)), "got 5 classes"),
        (lambda: rewards.TreeDiscounted(DEEP, 1.1, 0.5), "a must lie in"),
        (lambda: rewards.TreeDiscounted(DEEP, 0.5, math.nan), "b must lie in"),
        (lambda: rewards.TreeConstrained(DEEP, 2, 0), "max_nodes must be at least 1"),
        (lambda: rewards.TreeConstrained(DEEP, 2, 1).reward(torch.eye(3), range(3)), "got 3 classes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

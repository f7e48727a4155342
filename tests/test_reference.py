"""Known values on real classifier outputs. Skipped unless TORCHSETS_DATA names their folder."""

import pytest
import torch

import torchsets as ts
from torchsets import heads, metrics, rewards, scores

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cifar(data):
    heldout, test = (ts.Outputs.load(data / f"cifar100_{part}.npz") for part in ("heldout", "test"))
    return heldout, test, ts.Taxonomy.from_file(data / "cifar100_classes.txt")


@pytest.mark.parametrize(
    ("build", "threshold", "coverage", "size", "wrong"),
    [
        (lambda t: ts.Conformal(scores.LAC(), 0.1), 0.033283, 0.9007, 3.379, 1.727),
        (lambda t: ts.Conformal(scores.LAC(), 0.1, delta=0.05), 0.031396, 0.9036, 3.498, 1.820),
        (lambda t: ts.Conformal(scores.LAC(), 0.1, by="class"), None, 0.8965, 3.992, 2.330),
        (lambda t: ts.AverageSize(scores.LAC(), 2), 0.081890, 0.8291, 2.016, 0.755),
        (lambda t: ts.Conformal(scores.APS(), 0.1), 0.172698, 0.9017, 4.409, 2.790),
        (lambda t: ts.Conformal(scores.RAPS(0.01, 2), 0.1), 0.134401, 0.9016, 3.928, 2.318),
        (lambda t: ts.Conformal(scores.SAPS(0.2), 0.1), -0.104031, 0.8988, 3.748, 1.914),
        (lambda t: ts.Conformal(scores.Ancestor(t), 0.1), 0.392329, 0.8998, 29.858, 27.235),
        (lambda t: ts.Conformal(scores.Composite(t, ratio=0), 0.1), 0.047936, 0.9014, 3.893, 1.468),
        (lambda t: ts.Conformal(scores.Composite(t, ratio=0.25), 0.1), 0.042828, 0.9014, 3.409, 1.546),
        (lambda t: rewards.FBeta(1), None, 0.7382, 1.3405, 0.400),
        (lambda t: rewards.Utility(1.6, 0.6), None, 0.7269, 1.2725, 0.359),
        (lambda t: rewards.Proportional(0.05), None, 0.8749, 2.6854, 1.210),
        (lambda t: rewards.Composite(t, 0.02, 0.1), None, 0.8444, 2.2781, 0.758),
        (lambda t: rewards.Hierarchical(t, 0.7, 0.3), None, 0.8047, 11.7128, 9.864),
    ],
)
def test_cifar100(cifar, build, threshold, coverage, size, wrong):
    heldout, test, taxonomy = cifar
    classifier = ts.SetClassifier(None, build(taxonomy)).calibrate(heldout)
    mask = classifier(test).mask
    if threshold is not None:
        assert classifier.rule.threshold == pytest.approx(threshold, abs=1e-6)
    assert metrics.coverage(mask, test.labels) == pytest.approx(coverage, abs=1e-4)
    assert metrics.mean_size(mask) == pytest.approx(size, abs=1e-3)
    assert metrics.wrong_block(mask, test.labels, taxonomy) == pytest.approx(wrong, abs=1e-3)


def test_softmax_aurc(cifar):
    evaluation = ts.SetClassifier(None, rewards.TopK(1)).evaluate(cifar[1])
    assert evaluation.coverage == pytest.approx(0.6586, abs=1e-4)
    assert evaluation.aurc == pytest.approx(0.1314, abs=1e-4)


def test_cifar10_probabilities(data):
    outputs = ts.Outputs.load(data / "cifar10_probs.npz")
    classifier = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.02), outputs="probs")
    assert classifier.calibrate(outputs[:5000]).evaluate(outputs[5000:]).coverage == pytest.approx(
        0.98, abs=0.008
    )


def test_imagenet_tree(data):
    tree = ts.Taxonomy.from_file(data / "imagenet_classes.txt")
    assert (len(tree), tree.depth) == (1000, 18)
    blocks = tree.cut(5)
    probs = ts.Outputs.load(data / "imagenet_sample.npz").logits.double().softmax(1)
    same = blocks.blocks[:, None] == blocks.blocks
    best = (0.6 * probs @ same.double()).amax(1).maximum(probs.amax(1)).clamp(min=0.2)
    rule = rewards.Hierarchical(blocks, 0.6, 0.2)
    assert (rule.expected_reward(rule(probs), probs) - best).abs().max() < 1e-12


def test_certified_risk_on_cifar100(cifar):
    logits, labels = (torch.cat([getattr(rows, name) for rows in cifar[:2]]) for name in ("logits", "labels"))
    s, losses = ts.SetClassifier(None, rewards.TopK(1))(logits).uncertainty, logits.argmax(1) != labels
    selector = ts.Selector(risk=0.05, delta=0.05)
    accepted = torch.stack(
        [selector.calibrate(s[r], losses[r])(s) for r in torch.randint(30000, (300, 5000))]
    )
    assert ((accepted & losses).sum(1) > 0.05 * accepted.sum(1)).sum() <= 15
    assert accepted.double().mean() >= 0.275


def with_head(**arguments):
    selector = ts.Selector(accept_rate=0.8)
    return ts.SetClassifier(None, rewards.TopK(1), selector=selector, head=heads.Residual(), **arguments)


def test_the_default_head_on_cifar100_logits(cifar):
    assert with_head().fit(cifar[0]).evaluate(cifar[1]).aurc <= 0.1305


def test_the_default_head_does_no_harm_on_cifar10(data):
    rows = ts.Outputs.load(data / "cifar10_probs.npz")
    result = with_head(outputs="probs").fit(rows[:5000]).evaluate(rows[5000:])
    assert result.aurc <= 1.01 * result.baseline_aurc

"""Every multi-label reward against a search over all sets and all truths, and through the classifier."""
# ruff: noqa: E501

import math
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsets as ts
from samples import all_sets, same_state, tagged
from torchsets import heads, metrics, multilabel, rewards, scores

# How to build each reward from a table g, and R(s, y) for the set s and the true labels y among n.
# fmt: off
CONTRACT = {
    "ExactMatch": (lambda g: multilabel.ExactMatch(), lambda g, n, s, y: s == y),
    "Hamming": (lambda g: multilabel.Hamming(), lambda g, n, s, y: 1 - len(s ^ y) / n),
    "FMeasure": (lambda g: multilabel.FMeasure(), lambda g, n, s, y: 2 * len(s & y) / (len(s) + len(y)) if s | y else 1),
    "Additive": (multilabel.Additive, lambda g, n, s, y: (y <= s) - g[len(s)]),
    "Additive, steep": (lambda g: multilabel.Additive([4 * x for x in g]), lambda g, n, s, y: (y <= s) - 4 * g[len(s)]),
    "Multiplicative": (multilabel.Multiplicative, lambda g, n, s, y: (y <= s) * g[len(s)]),
    "Multiplicative, function": (lambda g: multilabel.Multiplicative(lambda m: 1 / (1 + m)), lambda g, n, s, y: (y <= s) / (1 + len(s))),
}
# fmt: on


def cases(name, device):
    """The rule, all sets, R [set, truth], rows of q, and the chance of each truth in each row."""
    build, definition = CONTRACT[name]
    for seed in range(18):
        n, pick = 1 + seed % 6, random.Random(seed).choice
        g = [pick([0, 0.1, 0.25, 0.3, 0.5, 0.8, 1]) for _ in range(n + 1)]
        masks, sets = all_sets(n, device)
        q = (
            torch.cat([torch.rand(8, n), torch.rand(8, n) ** 3, torch.randint(5, (12, n)) / 4])
            .double()
            .to(device)
        )
        table = q.new_tensor([[definition(g, n, s, y) for y in sets] for s in sets])
        yield build(g), masks, table, q, torch.where(masks, q[:, None], 1 - q[:, None]).prod(2)


def test_every_reward_is_in_the_contract():
    assert {
        name for name in multilabel.__all__ if hasattr(getattr(multilabel, name), "reward")
    } <= CONTRACT.keys()


@pytest.mark.parametrize("name", CONTRACT)
def test_contract(name, device):
    for rule, masks, table, q, chances in cases(name, device):
        values, count = chances @ table.T, len(masks)
        earned = rule.reward(masks.repeat_interleave(count, 0), masks.repeat(count, 1))
        torch.testing.assert_close(earned, table.flatten().float())
        expected = rule.expected_reward(masks.repeat(len(q), 1), q.repeat_interleave(count, 0))
        torch.testing.assert_close(expected, values.flatten(), atol=1e-12, rtol=0)
        for dtype in (torch.float64, torch.float32):
            attained = values[(rule(q.to(dtype))[:, None] == masks).all(2)]
            torch.testing.assert_close(attained, values.amax(1), atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", CONTRACT)
def test_regret_and_its_plug_in_risk(name, device):
    for rule, masks, table, q, chances in cases(name, device):
        classifier = ts.SetClassifier(None, rule, outputs="multilabel_probs")
        prediction = classifier(q)
        regret = (table.amax(0) - table)[(prediction.mask[:, None] == masks).all(2).nonzero()[:, 1]]
        torch.testing.assert_close(prediction.uncertainty, (chances * regret).sum(1), atol=1e-12, rtol=0)
        truth = torch.randint(len(masks), (len(q),))
        evaluation = classifier.evaluate(ts.Outputs(probs=q, labels=masks[truth], multilabel=True))
        assert evaluation.mean_loss == pytest.approx(regret[range(len(q)), truth].mean().item())


@pytest.mark.parametrize("name", CONTRACT)
def test_a_set_does_not_depend_on_the_batch(name, device, monkeypatch):
    classifier = ts.SetClassifier(None, CONTRACT[name][0](torch.rand(8).tolist()), outputs="multilabel")
    logits = torch.randn(60, 7, device=device)
    whole, alone = classifier(logits), [classifier(row[None]) for row in logits]
    monkeypatch.setattr("torchsets._core.chunks._BUDGET", 2500)
    for field in ("mask", "probs", "uncertainty"):
        assert torch.equal(torch.cat([getattr(one, field) for one in alone]), getattr(whole, field))
        assert torch.equal(getattr(classifier(logits), field), getattr(whole, field))
    assert classifier(logits[:0]).mask.shape == (0, 7)


def test_the_additive_objective_can_dip_and_rise():
    rule, q = multilabel.Additive(lambda m: 0.3 * m), torch.full((3, 2), 0.5)
    assert rule.expected_reward([[0, 0], [1, 0], [1, 1]], q).tolist() == pytest.approx([0.25, 0.2, 0.4])
    assert rule(q).all()


def test_ties_and_forbidden_sizes():
    assert multilabel.Hamming()([[0.5, 0.49]]).tolist() == [[True, False]]
    one = multilabel.Additive([math.inf, 0, math.inf, math.inf])
    assert one([[0.2, 0.7, 0.7]]).tolist() == [[False, True, False]]
    assert ts.SetClassifier(None, one, outputs="multilabel")(torch.randn(9, 3)).uncertainty.isfinite().all()


def test_f_measure_of_many_labels():
    q, rule = torch.rand(1, 150, dtype=torch.float64) ** 6, multilabel.FMeasure()
    prefixes = q.argsort(descending=True).argsort() < torch.arange(151)[:, None]
    values = rule.expected_reward(prefixes, q.expand(151, -1))
    assert torch.equal(rule(q)[0], prefixes[values.argmax()])
    truths = torch.rand(20000, 150) < q
    assert rule.reward(rule(q).expand(20000, -1), truths).mean() == pytest.approx(
        values.max().item(), abs=0.003
    )


def test_through_a_model_and_a_loader(device):
    model, x = nn.Linear(4, 5).to(device), 3 * torch.randn(300, 4)
    q = model(x.to(device)).sigmoid().detach().cpu()
    y = (torch.rand_like(q) < q).float()  # As BCEWithLogitsLoss takes them.
    loader = DataLoader(TensorDataset(x, y), 64)
    classifier = ts.SetClassifier(model, multilabel.FMeasure(), outputs="multilabel", classes=list("abcde"))
    prediction = classifier.calibrate(loader)(x)
    torch.testing.assert_close(prediction.probs.cpu(), q)
    assert torch.equal(prediction.mask, multilabel.FMeasure()(prediction.probs))
    assert prediction.names()[0][0] == "abcde"[q[0].argmax()]
    mask, evaluation = prediction.mask.cpu(), classifier.evaluate(loader)
    assert evaluation.coverage == pytest.approx(
        sum(bool((m >= t).all()) for m, t in zip(mask, y, strict=True)) / 300
    )
    assert evaluation.coverage == metrics.coverage(mask, y)


@pytest.mark.parametrize(
    ("loss", "risk", "mean_loss"), [("miss", 1 - 0.8 * 0.9, 2 / 3), ("top1", 0.4, 1 / 3)]
)
def test_named_losses(loss, risk, mean_loss):
    outputs = ts.Outputs(probs=[[0.6, 0.2, 0.1]] * 3, labels=[[1, 1, 0], [0, 0, 0], [1, 0, 1]])
    classifier = ts.SetClassifier(None, multilabel.Hamming(), outputs="multilabel_probs", loss=loss)
    assert classifier(outputs).uncertainty.tolist() == pytest.approx([risk] * 3)
    assert classifier.evaluate(outputs).mean_loss == pytest.approx(mean_loss)
    assert "label" in classifier.summary.loss


def test_a_head_and_a_selector():
    heldout, test = tagged(3000), tagged(3000)
    classifier = ts.SetClassifier(
        None,
        multilabel.FMeasure(),
        outputs="multilabel",
        selector=ts.Selector(risk=0.15, delta=None),
        head=heads.Residual(),
        trainer=ts.SeleTrainer(epochs=2),
    )
    evaluation = classifier.fit(heldout).evaluate(test)
    assert evaluation.risk == pytest.approx(0.15, abs=0.03) and evaluation.mean_loss > 0.19
    state = {key: value.clone() for key, value in classifier.state_dict().items()}
    assert same_state(classifier.calibrate(heldout[torch.randperm(3000)]).state_dict(), state)
    certain = torch.tensor([[math.inf, 0, 0, 0, 0, -math.inf], [-math.inf] * 6])
    evidence = ts.Evidence(certain, certain.sigmoid(), certain > 0, torch.zeros(2))
    assert classifier.head(evidence).isfinite().all()


def test_temperature_and_views_on_probabilities():
    classifier = ts.SetClassifier(
        nn.Identity(),
        multilabel.Hamming(),
        outputs="multilabel_probs",
        temperature=0.5,
        views=[abs, torch.sqrt],
    )
    probs = classifier(torch.tensor([[1.0, 0.0, 0.25]])).probs
    assert probs[0].tolist() == pytest.approx([1, 0, 0.375**2 / (0.375**2 + 0.625**2)])


def test_outputs_keep_their_kind(tmp_path):
    for outputs in (tagged(5), ts.Outputs(probs=[[0.9], [0.2]], multilabel=True)):
        outputs.save(tmp_path / "a.npz")
        again = ts.Outputs.load(tmp_path / "a.npz")[[1, 0]]
        assert again.multilabel and torch.equal(
            getattr(again, again.kind), getattr(outputs, outputs.kind)[[1, 0]]
        )


def test_a_second_sigmoid_is_refused():
    with pytest.raises(ValueError, match='outputs="multilabel_probs"'):
        ts.SetClassifier(None, multilabel.Hamming(), outputs="multilabel")(torch.rand(8, 3))


def labelled(rule=None):
    return ts.SetClassifier(None, rule or multilabel.Hamming(), outputs="multilabel")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: multilabel.Hamming()([[0.2, 0.1], [1.5, -2]]), "row 1 ranges from -2 to 1.5.*sigmoid"),
        (lambda: multilabel.FMeasure()([[0.2, 0.1], [0, math.nan]]), "row 1 holds NaN"),
        (lambda: multilabel.Hamming()([0.2, 0.1]), r"shape \[B, N\]"),
        (lambda: multilabel.Hamming().reward([[1, 0]], [1]), "multi-hot"),
        (lambda: multilabel.Hamming().reward([[1, 0]], [[0.9, 0.1]]), "soft labels"),
        (lambda: multilabel.Additive([0, 1, 2])(torch.rand(1, 3)), "got 3 classes, but g"),
        (lambda: multilabel.Multiplicative(lambda m: 1 / m)(torch.rand(1, 3)), r"g\(0\) = inf"),
        (lambda: multilabel.FMeasure()(torch.rand(1, 10001)), "limited to 10000 labels"),
        (lambda: labelled()([[0, math.inf]]), "row 0 holds NaN or infinity"),
        (lambda: ts.SetClassifier(None, multilabel.Hamming()), "use outputs='multilabel'"),
        (lambda: labelled(rewards.TopK(1)), "TopK is for one true class"),
        (lambda: labelled(ts.Conformal(scores.LAC(), 0.1)), "from torchsets.multilabel"),
        (lambda: ts.SetClassifier(None, rewards.TopK(1), loss=multilabel.Hamming()), "the loss Hamming"),
        (lambda: ts.SetClassifier(None, rewards.TopK(1)).evaluate(tagged(4)), "hold multi-label logits"),
        (
            lambda: labelled().evaluate(ts.Outputs(logits=torch.randn(2, 3), labels=[0, 1])),
            "multi-hot labels",
        ),
        (lambda: labelled().evaluate([(torch.randn(2, 3), torch.tensor([0, 1]))]), "must be multi-hot"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

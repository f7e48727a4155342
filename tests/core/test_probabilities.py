"""Every way in for probabilities and logits treats odd input alike."""

import math

import numpy as np
import pytest
import torch

import torchsets as ts
from samples import every_score, honest
from torchsets import heads, rewards, scores

TAXONOMY = ts.Taxonomy.from_blocks([0, 0, 1])
SCORES = every_score(TAXONOMY)
ENTRIES = [
    rewards.FBeta(1),
    rewards.Relative(0.5),
    rewards.Mass(0.5),
    *SCORES,
    lambda p: ts.AverageSize(scores.LAC(), 1).calibrate(p),
    lambda p: ts.Conformal(scores.LAC(), 0.5).calibrate(p, [0] * len(p)),
    lambda p: ts.Outputs(probs=p),
    ts.SetClassifier(None, rewards.TopK(1), outputs="probs"),
]
GOOD = [0.5, 0.3, 0.2]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("probs", "message"),
    [
        ([GOOD, [2.0, -1.0, 0.0]], "row 1 .* apply softmax"),
        ([GOOD, [0.5, 0.3, 0.212]], "row 1 .* sum 1.012"),
        ([GOOD, [1.0, -1e-9, 0.0]], "row 1"),
        ([GOOD, GOOD, [math.nan, 0, 1], [math.nan] * 3], "row 2 holds NaN"),
        ([GOOD, [math.inf, 0, 0]], "row 1 holds NaN or infinity"),
        ([0.3, 0.7], "two columns"),
        ([[GOOD]], r"got \[1, 1, 3\]"),
        ([GOOD, [1.0]], "rows of one length"),
    ],
)
def test_bad_probabilities(entry, probs, message):
    with pytest.raises(ValueError, match=message):
        entry(probs)


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([[3.0, 1], [math.nan, 0]], "row 1"),
        ([[3.0, 1], [3, 1], [0, math.inf]], "row 2"),
        ([[-math.inf, -math.inf]], "row 0"),
        ([0.3, 2.0], "two columns"),
    ],
)
def test_bad_logits(logits, message):
    with pytest.raises(ValueError, match=message):
        ts.SetClassifier(torch.nn.Identity(), rewards.TopK(1))(torch.tensor(logits))


def test_rounded_rows_are_used_as_given():
    probs = torch.tensor([[0.333, 0.333, 0.333], [1.00001, 0, 0], [0.5, 0.3, 0.211]])
    prediction = ts.SetClassifier(None, rewards.Linear(0.3331), outputs="probs")(probs)
    assert torch.equal(prediction.probs, probs)
    assert prediction.sets() == [[], [0], [0]]
    assert scores.LAC()(torch.full((1, 1000), 0.0014)).sum() == pytest.approx(1.4)
    with pytest.raises(ValueError, match="within 0.5"):
        scores.LAC()(torch.full((1, 2000), 0.0008))


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_two_decimals_may_move_the_sum_as_far_as_rounding_can(classes, dtype, device):
    probs = torch.randn(300, classes, dtype=dtype).softmax(1).round(decimals=2).to(device)
    assert (probs.sum(1) - 1).abs().max() > 0.011 + 0.0005 * classes
    assert torch.equal(ts.SetClassifier(None, rewards.TopK(1), outputs="probs")(probs).probs, probs)
    for start in ([0.9, 0.17], [0.49], [0.8, 0.123], [0.9, 0.11, -0.01]):
        probs[7] = torch.tensor(start + [0] * (classes - len(start)))
        with pytest.raises(ValueError, match="row 7"):
            scores.LAC()(probs)


@pytest.mark.parametrize("method", ["fit", "calibrate", "evaluate"])
def test_probabilities_given_as_logits(method):
    outputs = ts.Outputs(logits=torch.randn(30, 3).softmax(1), labels=[0] * 30)
    with pytest.raises(ValueError, match='outputs="probs"'):
        getattr(ts.SetClassifier(None, rewards.TopK(1)), method)(outputs)


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("score", SCORES)
def test_certain_rows_and_masked_classes(kind, score):
    certain = torch.tensor([[40.0, 0, 0], [0, -math.inf, -math.inf], [-math.inf, -math.inf, 5]])
    rows = honest(400, 3)
    logits, labels = torch.cat([rows.logits, certain.repeat(9, 1)]), [*rows.labels, *[0, 0, 2] * 9]
    convert = (lambda x: x) if kind == "logits" else (lambda x: x.softmax(1))
    classifier = ts.SetClassifier(
        None,
        ts.Conformal(score, 0.1),
        selector=ts.Selector(accept_rate=0.5),
        head=heads.Residual(),
        trainer=ts.SeleTrainer(epochs=2),
        outputs=kind,
    )
    prediction = classifier.fit(ts.Outputs(**{kind: convert(logits)}, labels=labels))(convert(certain))
    assert prediction.sets() == [[0], [0], [2]]
    assert prediction.uncertainty.isfinite().all() and prediction.accepted.all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_dtype_gives_the_same_sets(dtype, device):
    rows = honest(300, 3)
    logits = ((rows.logits * 8).round() / 8).to(device)  # Exact in every dtype.
    for rule in (rewards.FBeta(1), *(ts.Conformal(score, 0.1) for score in SCORES)):
        classifier = ts.SetClassifier(None, rule).calibrate(ts.Outputs(logits=logits, labels=rows.labels))
        new = (torch.randn(100, 3, device=device) * 64).round() / 64
        assert torch.equal(classifier(new.to(dtype)).mask, classifier(new).mask)
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(classifier(new.to(dtype)).mask, classifier(new).mask)


def test_arrays_of_any_layout():
    array = torch.randn(6, 3).softmax(1).numpy()
    expected = rewards.FBeta(1)(torch.tensor(array))
    array.flags.writeable = False
    assert torch.equal(rewards.FBeta(1)(array), expected)
    assert torch.equal(rewards.FBeta(1)(array[::-1]), expected.flip(0))
    assert torch.equal(rewards.FBeta(1)(np.asfortranarray(array)), expected)

"""Drift, and the sample of calibration rows behind it."""

import pytest
import torch

import torchsets as ts
from samples import honest
from torchsets import rewards, scores
from torchsets.assessment import _drift


def selective():
    return ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1), selector=ts.Selector(accept_rate=0.7))


def test_the_figures_are_those_of_the_two_sets_of_rows():
    old, new = honest(500), honest(300)
    classifier = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1)).calibrate(old)
    drift = classifier.drift([new.logits])
    assert (drift.rows, drift.calibration_rows, drift.accept_rate) == (300, 500, 1)
    assert drift.mean_size == pytest.approx(classifier.evaluate(new).mean_size)
    assert drift.calibration_mean_size == pytest.approx(classifier.evaluate(old).mean_size)
    assert selective().calibrate(old).drift(new).calibration_accept_rate == 0.7


@pytest.mark.slow
def test_false_alarms_are_rare_and_a_shift_is_seen():
    alarms, seen = 0, 0
    for _ in range(150):
        classifier, new = selective().calibrate(honest(600)), honest(400)
        alarms += classifier.drift(new).drifted
        seen += classifier.drift(ts.Outputs(logits=0.7 * new.logits)).drifted
    assert alarms <= 4 and seen >= 145


def test_the_sizes_belong_to_their_thresholds():
    rows = honest(200)
    calibrated = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1)).calibrate(rows)
    for classifier in (ts.SetClassifier(None, rewards.FBeta(1)), calibrated.with_alpha(0.3)):
        with pytest.raises(ts.NotCalibratedError, match="call calibrate"):
            classifier.drift(rows)
        assert not classifier.calibrate(rows).drift(rows).drifted


def test_the_sample_is_uniform_and_the_same_in_any_batches():
    samples = []
    for size in (37, 999, 20500):
        sample = _drift.Sample(10**6, loops=False)
        for rows in torch.arange(20500).split(size):
            sample.add({"rows": rows})
        samples.append(sample.joined()["rows"])
    assert all(torch.equal(samples[0], other) for other in samples) and len(samples[0].unique()) == 1000
    assert (samples[0] // 4100).bincount().tolist() == pytest.approx([200] * 5, abs=45)

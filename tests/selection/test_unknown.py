"""Flagging rows that are unlike the held-out ones."""

import json

import pytest
import torch

import torchsets as ts
from samples import honest, votes
from torchsets import multilabel, rewards, scores


def clustered(count, shift=0.0):
    rows = honest(count)
    return ts.Outputs(
        logits=rows.logits, labels=rows.labels, features=torch.randn(count, 8) + 3 * (1 - shift)
    )


@pytest.mark.parametrize("kind", ["features", "logits", "ties"])
def test_ordinary_rows_are_flagged_at_the_rate_alpha(kind, device):
    def rows(count):
        found = clustered(count)
        logits = votes(count, trees=2).log() if kind == "ties" else found.logits
        return logits.to(device), found.features.to(device) if kind == "features" else None

    new = rows(1000)
    rate = sum(float(ts.Unknown(0.1).calibrate(*rows(58))(*new).float().mean()) for _ in range(300)) / 300
    assert rate < 0.112 and (kind == "ties" or rate > 0.088)


def test_strange_rows_are_flagged_never_accepted_and_alike_in_any_batch(in_tmp):
    classifier = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1), unknown=ts.Unknown(0.05)).calibrate(
        clustered(2000)
    )
    assert (
        classifier.summary.rows == {"unknown": 500, "rule": 1000} and "At most 5%" in classifier.summary.text
    )
    assert classifier(clustered(200, shift=2)).unknown.all()
    ts.save(classifier.with_alpha(0.2), "p")
    new, loaded = clustered(1000), ts.load("p")
    found = classifier(new)
    assert torch.equal(found.accepted, ~found.unknown) and not classifier.drift(new).drifted
    assert torch.equal(
        torch.cat([loaded(new[rows]).unknown for rows in torch.arange(1000).split(37)]), found.unknown
    )
    assert classifier.evaluate(new).unknown_rate == pytest.approx(0.05, abs=0.03)
    assert "Rows flagged as unknown" in ts.Monitor(classifier).update(clustered(100, shift=2)).summary
    with pytest.raises(ValueError, match="8 features"):
        classifier(new.logits)
    assert ts.SetClassifier(None, rewards.TopK(1))(new.logits).unknown is None


def test_the_certificate_counts_only_unflagged_rows_and_follows_the_flag():
    selector, rows = ts.Selector(risk=0.3, delta=0.1), clustered(4000)
    classifier = ts.SetClassifier(None, rewards.TopK(1), selector=selector, unknown=ts.Unknown(0.25)).fit(
        rows
    )
    assert classifier.summary.rows["selector"] == pytest.approx(1500, abs=100)
    found = classifier(rows)
    assert torch.equal(found.accepted, selector(found.uncertainty) & ~found.unknown)
    classifier.unknown.calibrate(rows.logits, rows.features)
    with pytest.raises(ts.NotCalibratedError, match="selector's threshold is out of date"):
        classifier(rows)


def test_remembered_rows_are_flagged_as_often_as_new_ones():
    """The calibration's acceptance, which drift and a monitor go by, counts them too."""
    rows, new = clustered(4000), clustered(4000)
    unknown = ts.Unknown(0.2, neighbors=1).calibrate(rows.logits, rows.features)
    own, other = (float(unknown(x.logits, x.features).float().mean()) for x in (rows, new))
    assert own == pytest.approx(other, abs=0.025)


def test_few_rows_and_bad_settings():
    with pytest.warns(UserWarning, match="needs 200 rows"):
        assert not ts.Unknown(0.01).calibrate(torch.randn(50, 3))(100 * torch.randn(9, 3)).any()
    with pytest.raises(TypeError, match="must be an Unknown"):
        ts.SetClassifier(None, rewards.TopK(1), unknown=0.05)
    with pytest.raises(ValueError, match="one true class"):
        ts.SetClassifier(None, multilabel.Hamming(), outputs="multilabel", unknown=ts.Unknown(0.1))


def test_the_command_line(run, in_tmp):
    clustered(1000).save("a.npz"), clustered(3, shift=2).save("b.npz")
    assert "Unknown rows" in run("fit a.npz --unknown 0.05 -o p")
    assert [(x["unknown"], x["accepted"]) for x in map(json.loads, run("predict p b.npz").splitlines())] == [
        (True, False)
    ] * 3
    assert "flagged as unknown" in run("evaluate p a.npz")

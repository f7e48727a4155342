"""The alarm."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import torchsets as ts
from samples import draw, honest, tagged, votes
from torchsets import heads, multilabel, rewards, scores
from torchsets.assessment._wealth import BLOCK, Wealth

STORED = Path(__file__).parents[1] / "stored"


def sets(rows=5000, **more):
    return ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1), **more).calibrate(honest(rows))


def selective():
    return sets(selector=ts.Selector(risk=0.25, delta=0.05), loss="top1", classes=list("abcdef"))


def mislabelled(count, fraction):
    rows = honest(count)
    return ts.Outputs(
        logits=rows.logits,
        labels=torch.where(torch.rand(count) < fraction, rows.logits.argmin(1), rows.labels),
    )


def feed(wealth, hits):
    blocks = wealth.blocks(len(hits))
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    wealth.add(len(hits), np.stack([np.add.reduceat(x, starts) for x in (hits, np.ones_like(hits))], 1))


def test_the_wealth_is_its_definition_in_any_batches():
    hits, wealth = (torch.rand(310, 1) < 0.2).double().numpy(), Wealth(np.array([0.1]), np.array([0.05]))
    for part in np.split(hits, [1, 7, 100, 101]):
        feed(wealth, part)
    expected = []
    for odds in (1.3, 2, 4, 20):
        bet, m = (odds / (9 + odds) - 0.1) / 0.09, 0
        for j, block in enumerate(hits[:300].reshape(-1, BLOCK), 1):
            m = (m + 1 / (j * (j + 1))) * np.prod(1 + bet * (block - 0.1))
        expected.append(m)
    assert wealth.evidence()[0] == pytest.approx(0.05 * np.mean(expected))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.95])
def test_a_rate_at_its_very_bound_seldom_sounds(rate):
    wealth = Wealth(np.full(2000, rate), np.full(2000, 0.1))
    for _ in range(4):
        feed(wealth, (torch.rand(500, 2000) < rate).double().numpy())
    assert 0.002 < (wealth.state["alarms"][0] > 0).mean() <= 0.1


def tied(count):
    probs = votes(count, trees=5)
    return ts.Outputs(probs=probs, labels=draw(probs))


KINDS = {
    "sets": lambda: (ts.Conformal(scores.LAC(), 0.1), {}, honest),
    "ties": lambda: (
        ts.Conformal(scores.LAC(), 0.3),
        {"outputs": "probs", "selector": ts.Selector(accept_rate=0.6)},
        tied,
    ),
    "by class": lambda: (ts.Conformal(scores.APS(), 0.2, by="class"), {}, honest),
    "macro": lambda: (ts.Conformal(scores.LAC(), 0.2, average="macro"), {}, honest),
    "triage": lambda: (
        ts.Conformal(scores.LAC(), 0.2, by="accepted"),
        {
            "selector": ts.Selector(risk=0.4, delta=0.01, by=[0, 1] * 3),
            "loss": "top1",
            "unknown": ts.Unknown(0.1),
        },
        honest,
    ),
    "many labels": lambda: (multilabel.Conformal(0.2, control="share"), {"outputs": "multilabel"}, tagged),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:nothing will be accepted")
@pytest.mark.parametrize("kind", KINDS)
def test_false_alarms_are_rare_even_after_a_small_calibration(kind):
    alarms = 0
    for _ in range(40):
        rule, more, rows = KINDS[kind]()
        monitor = ts.Monitor(ts.SetClassifier(None, rule, **more).calibrate(rows(600)), delta=0.3)
        alarms += monitor.update(rows(6000)).alarm
    assert alarms <= 0.3 * 40 and any("coverage" in name for name in monitor.evidence)


def test_more_misses_are_found_soon_dated_and_never_forgotten():
    classifier, delays = sets(), []
    for _ in range(11):
        monitor = ts.Monitor(classifier).update(honest(1000)).update(mislabelled(2000, 1 / 9))
        (found,) = monitor.findings
        delays.append((found["found_at"] - 1000, found["since"], found["rate"]))
    delay, since, rate = torch.tensor(delays).median(0).values.tolist()
    assert delay < 600 and 850 < since < 1150 and rate == pytest.approx(0.2, abs=0.04)
    assert (
        monitor.update(honest(20000)).alarm
        and "Misses: " in monitor.summary
        and "calibrate" in monitor.summary
    )


@pytest.mark.parametrize(
    "change, family",
    [
        (lambda z: z.index_fill(1, torch.tensor([2]), -9), "the predicted classes"),
        (lambda z: 0.6 * z, "the uncertainty"),
        (lambda z: 2 * z, "the set sizes"),
        (lambda z: 0.6 * z, "the acceptance"),
    ],
)
def test_changes_are_seen_without_labels(change, family, device):
    monitor = ts.Monitor(selective()).update(honest(1000).logits.to(device))
    assert not monitor.alarm and monitor.update(change(honest(500).logits).to(device)).alarm
    assert family in [x["family"] for x in monitor.findings] and monitor.evidence[family] > 1
    if "classes" in family:
        assert "Rows predicted as c: " in monitor.summary and monitor.findings[0]["rate"] < 0.03


def test_each_class_and_the_certificate_are_watched():
    selector = ts.Selector(risk=0.3, delta=0.05, by="class")
    classifier = ts.SetClassifier(
        None, ts.Conformal(scores.LAC(), 0.1, by="class"), selector=selector, loss="top1"
    )
    rows, monitor = honest(3000), ts.Monitor(classifier.calibrate(honest(12000)))
    monitor.update(rows.logits, torch.where(rows.logits.argmax(1) == 1, 4, rows.labels))
    assert {"misses among class 4", "losses among the accepted rows of class 1"} <= {
        x["what"] for x in monitor.findings
    }
    assert "misses among class 0" not in monitor.summary.lower()


def test_batches_predictions_loaders_and_late_labels_count_alike(in_tmp):
    classifier, rows = selective(), mislabelled(1010, 0.2)
    whole, parts, late = ts.Monitor(classifier).update(rows), ts.Monitor(classifier), ts.Monitor(classifier)
    sizes = set()
    for z, y in zip(rows.logits.split(77), rows.labels.split(77), strict=True):
        parts.update(classifier(z), y).save("state")
        parts = ts.Monitor.load("state", classifier)
        sizes.add(Path("state").stat().st_size)
    late = pickle.loads(pickle.dumps(late.update(rows.logits))).update(rows, late=True)
    loaded = ts.Monitor(classifier).update(
        torch.utils.data.DataLoader(list(zip(rows.logits, rows.labels, strict=True)), 100)
    )
    for other in (parts, late, loaded, copy.deepcopy(whole)):
        assert other.summary == whole.summary and other.evidence == pytest.approx(whole.evidence)
    assert whole.alarm and len(sizes) == 1
    some = rows.labels.masked_fill(torch.arange(1010) % 10 > 0, -1)
    assert ts.Monitor(classifier).update(rows.logits, some).rows == (1010, 101)


def test_rows_sorted_by_label_and_bursts_are_no_change():
    classifier, rows = sets(), honest(3000)
    assert not ts.Monitor(classifier).update(rows[rows.labels.argsort()]).alarm
    units = torch.arange(3000) // 30
    monitor = ts.Monitor(classifier).update(rows.logits[units], units=units)
    assert not monitor.alarm and monitor.rows == (100, 0)


@pytest.mark.parametrize("way", ["late", "some", "mostly"])
def test_labels_of_rejected_rows_do_not_pass_for_a_sample(way):
    rule, selector = ts.Conformal(scores.RAPS(1, 1), 0.1), ts.Selector(accept_rate=0.7)
    classifier = ts.SetClassifier(None, rule, selector=selector, loss="top1").calibrate(honest(5000))
    rows, monitor = honest(20000), ts.Monitor(classifier)
    picked = ~classifier(rows).accepted | (torch.rand(20000) < 0.05 * (way == "mostly"))
    with pytest.warns(UserWarning, match="no random sample"):
        if way == "late":
            monitor.update(rows.logits).update(rows[picked], late=True)
        else:
            monitor.update(rows.logits, rows.labels.masked_fill(~picked, -1))
    assert not monitor.alarm and "no random sample" in monitor.summary
    assert classifier.evaluate(rows[picked]).coverage < 0.87


def test_a_stream_of_rejected_rows_alone_is_no_check_of_the_coverage():
    classifier, rows = selective(), honest(3000)
    monitor = ts.Monitor(classifier).update(rows[~classifier(rows).accepted])
    assert "no random sample" in monitor.summary and monitor.evidence["the coverage"] < 0.05


def test_what_cannot_be_watched_is_said():
    old = ts.load(STORED / "conformal_v1.safetensors", stored_outputs=True)
    assert "cannot watch the uncertainty or the predicted classes" in ts.Monitor(old).summary
    assert {"the set sizes", "the coverage"} <= set(ts.Monitor(old).evidence)
    assert "cannot watch the risk" in ts.Monitor(sets(selector=ts.Selector(risk=0.05, delta=None))).summary
    assert list(ts.Monitor(sets().with_alpha(0.2)).evidence) == ["the coverage"]
    trained = ts.SetClassifier(None, rewards.TopK(1), head=heads.Stacked(0), trainer=ts.SeleTrainer(epochs=1))
    for classifier in (trained.fit(honest(200)), ts.SetClassifier(None, rewards.TopK(1))):
        with pytest.raises(ValueError, match="nothing to watch"):
            ts.Monitor(classifier)


def test_another_calibration_and_other_files_are_refused(in_tmp):
    classifier = sets(500)
    monitor = ts.Monitor(classifier)
    monitor.save("state"), ts.save(classifier, "p")
    with pytest.raises(ValueError, match="not the state of a monitor"):
        ts.Monitor.load("p", classifier)
    Path("edited").write_bytes(Path("state").read_bytes()[:-1] + b"\1")
    with pytest.raises(ValueError, match="damaged"):
        ts.Monitor.load("edited", classifier)
    with pytest.raises(ValueError, match="labels must lie"):
        monitor.update(torch.randn(2, 6), [0, 6])
    assert monitor.rows == (0, 0)
    classifier.calibrate(honest(500))
    with pytest.raises(ValueError, match="another predictor"):
        ts.Monitor.load("state", classifier)
    with pytest.raises(ValueError, match="start a new one"):
        monitor.update(honest(5))


def test_a_stored_state_goes_on():
    monitor = ts.Monitor.load(STORED / "monitor_v1.state", ts.load(STORED / "unknown_v1.safetensors"))
    assert (monitor.rows, monitor.alarm, monitor.delta) == ((510, 510), True, 0.1)
    assert monitor.findings[0]["what"] == "misses" and monitor.update(honest(40, 4)).rows == (550, 550)


def test_the_command(run, refused, in_tmp, monkeypatch):
    ts.save(sets(), "p")
    quiet = honest(1000)
    ts.Outputs(logits=quiet.logits).save("a.npz"), quiet[torch.randperm(1000)].save("labelled.npz")
    mislabelled(1000, 0.3).save("b.npz")
    assert "No alarm after 1000 rows, 0 of" in run("monitor p a.npz --state s")
    assert (
        not json.loads(run("monitor p a.npz --state s --json"))["counted"] and "fed before" in run.output.err
    )
    assert "after 1000 rows, 1000 of them" in run("monitor p labelled.npz --state s")
    refused("monitor p b.npz --state s --delta 0.2", "cannot be changed")
    refused("monitor p b.npz --state p", "also an input")
    before = Path("s").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        run("monitor p b.npz --state s")
    assert Path("s").read_bytes() == before
    for _ in range(2):
        with pytest.raises(SystemExit, match="3"):
            run("monitor p b.npz --state s")
    assert ts.Monitor.load("s", ts.load("p")).rows == (2000, 2000)


def test_drift_names_a_class_that_vanished():
    classifier, z = sets(classes=list("abcdef")), honest(2000).logits
    swapped = torch.where((z.argmax(1) == 2)[:, None], z.roll(1, 1), z)
    found = classifier.drift(ts.Outputs(logits=swapped))
    assert (
        found.drifted and {x["name"] for x in found.moved_classes} == {"c", "d"} and "c from 1" in repr(found)
    )
    assert classifier.drift(ts.Outputs(logits=z)).moved_classes == []

"""Logs, tables and folders that grow, slide or change their order between updates."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import torchsets as ts
from samples import draw, honest, votes

STORED = Path(__file__).parents[1] / "stored"
KINDS = {
    "precise": lambda rows: honest(rows).logits.softmax(1),
    "votes": lambda rows: votes(rows, trees=10),
    "one vote": lambda rows: votes(rows, trees=1),
}
LOGS = {
    "growing": lambda run: torch.arange(100 * run + 100),
    "newest first": lambda run: torch.arange(100 * run + 100).flip(0),
    "sliding": lambda run: torch.arange(max(0, 100 * run - 150), 100 * run + 100),
    "two logs in turn": lambda run: torch.arange(100 * (run // 2) + 100) + 300 * (run % 2),
    "shuffled": lambda run: torch.randperm(100 * run + 100),
    "shuffled window": lambda run: torch.randperm(min(run + 1, 2) * 100) + max(0, 100 * run - 100),
}


def rows_of(kind, count, **more):
    probs = KINDS[kind](count)
    return ts.Outputs(probs=probs, labels=draw(probs), **more)


def watching(kind="precise"):
    classifier = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1), outputs="probs")
    return ts.Monitor(classifier.calibrate(rows_of(kind, 2000)))


@pytest.mark.parametrize("names", [None, "ids", "paths"])
@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_row_and_label_counts_once(kind, log, names):
    monitor, rows = watching(kind), rows_of(kind, 600, **({names: range(600)} if names else {}))
    for run in range(6):
        monitor.update(rows[LOGS[log](run)])
    if not names and (kind, log) in {("one vote", "shuffled")} | {(x, "shuffled window") for x in KINDS}:
        # Coarse rows in no order and without names could as well be new ones. None is dropped.
        assert monitor.rows[0] >= 600 and (kind != "precise" or monitor.rows == (600, 600))
    else:
        assert monitor.rows == (600, 600) and not monitor.alarm


def test_a_growing_log_gives_the_evidence_of_its_rows_and_a_state_of_their_size(in_tmp):
    monitor, rows, sizes = watching(), rows_of("precise", 1000), []
    for end in [*range(1, 6), *range(100, 1001, 100), 1000, 300]:
        monitor.update(rows[:end]).save("state")
        monitor = ts.Monitor.load("state", monitor.classifier)
        sizes.append(Path("state").stat().st_size)
    assert monitor.evidence == pytest.approx(ts.Monitor(monitor.classifier).update(rows).evidence)
    assert pickle.loads(pickle.dumps(monitor)).update(rows).rows == (1000, 1000)
    assert sizes[-1] == sizes[-3] and sizes[-3] - sizes[-4] == pytest.approx(1000, abs=16)


@pytest.mark.parametrize("restarting_ids", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_new_rows_are_never_taken_for_old_ones(kind, restarting_ids):
    monitor, sizes = watching(kind), [50, 50, 3, 1, 1, 1, 120, 50, 7] * 4
    for day, size in enumerate(sizes):
        rows = rows_of(kind, size, ids=range(size) if restarting_ids else None)
        monitor.update(rows[rows.probs.argmax(1).argsort()] if day % 3 == 1 else rows)
    assert monitor.rows == (sum(sizes), sum(sizes))


def test_equal_votes_and_new_ids_are_new_rows():
    monitor, rows = watching("votes"), rows_of("votes", 100)
    for _ in range(3):
        monitor.update(rows[:1])
    for start in (0, 100):
        monitor.update(ts.Outputs(probs=rows.probs.flip(0), ids=range(start, start + 100)))
    assert monitor.rows == (203, 3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_log_of_days_whose_ids_restart(kind):
    monitor, rows = watching(kind), rows_of(kind, 400, ids=[*range(100)] * 4)
    for start, end in [(0, 100), (0, 200), (100, 300), (100, 350), (300, 400)]:
        monitor.update(rows[start:end])
    assert monitor.rows == (400, 400)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_that_is_there_twice_counts_once_with_its_label(kind):
    rows = rows_of(kind, 100, ids=range(100))[[*range(100), *range(40)]]
    labels = torch.where(torch.arange(140) < 50, -1, rows.labels)
    assert watching(kind).update(rows, labels).update(rows, labels).rows == (100, 90)


def test_outputs_that_were_computed_again_or_rounded_are_the_same_rows():
    monitor, rows = watching(), rows_of("precise", 300, ids=range(300))
    rounded = ts.Outputs(probs=rows.probs.round(decimals=4), ids=rows.ids)
    assert monitor.update(rows[:200]).update(rounded).rows == (300, 200)


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_labels_that_come_later_count_once(kind, has_ids):
    monitor, rows = watching(kind), rows_of(kind, 500, ids=range(500) if has_ids else None)
    for end in range(100, 501, 100):
        labels = rows.labels[:end].masked_fill(torch.arange(end) >= end - 100, -1)
        assert monitor.update(rows[:end], labels).rows == (end, end - 100)
    for _ in range(2):
        assert monitor.update(rows[400:], late=True).rows == (500, 500)
    assert monitor.evidence == pytest.approx(ts.Monitor(monitor.classifier).update(rows).evidence, rel=0.2)


def test_a_unit_that_grows_counts_once():
    monitor, rows = watching(), rows_of("precise", 300, ids=range(300), units=torch.arange(300) // 10)
    for start, end in [(0, 95), (0, 201), (200, 300)]:
        monitor.update(rows[start:end])
    assert monitor.rows == (30, 30)


def test_a_refused_update_is_not_remembered():
    monitor, rows = watching(), rows_of("precise", 100, ids=range(100))
    with pytest.raises(ValueError, match="labels must lie"):
        monitor.update(rows, rows.labels + 6)
    assert monitor.update(rows).rows == (100, 100)


@pytest.mark.parametrize("key", [lambda p: p.amax(1), lambda p: -p.amax(1), lambda p: p.argmax(1) * 5 % 6])
def test_a_sorted_table_is_no_change(key):
    rows = rows_of("precise", 2000)
    assert not watching().update(rows[key(rows.probs).argsort()]).alarm


def test_a_photo_is_known_by_its_content(in_tmp):
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 6))
    model.preprocess, model.classes = (lambda image: torch.ones(1)), list("abcdef")  # All outputs are equal.
    classifier = ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.1), progress=False)
    monitor = ts.Monitor(classifier.calibrate(honest(500)))

    def count(*photos):
        for name, shade in photos:
            Image.new("L", (4, 4), shade).save(name)
        return monitor.update(ts.image_folder("new", model, workers=0)).rows

    Path("new").mkdir()
    assert count(("new/1.png", 1), ("new/latest.png", 2)) == (2, 0)
    assert count(("new/latest.png", 3)) == count(("new/copy.png", 1)) == (3, 0)
    shutil.move("new", "b"), Path("new").mkdir(), shutil.move("b", "new")
    assert count() == (3, 2) and count(("new/b/latest.png", 4)) == count() == (4, 3)


def test_a_path_that_is_used_again_holds_a_new_row(in_tmp):
    Image.new("L", (4, 4)).save("latest.png")
    monitor, rows = watching(), rows_of("precise", 60, paths=["latest.png"] * 60)
    for row in range(30):
        monitor.update(rows[[row]])
    assert monitor.rows == (30, 30) and monitor.update(rows).rows == (60, 60)


def test_the_command_on_a_table_that_grows(run, in_tmp):
    ts.save(watching("votes").classifier, "p")
    lines = [",".join(map(str, [f"r{row}", *p])) for row, p in enumerate(votes(300).tolist())]
    found = []
    for part in (lines[:100], lines[:200][::-1], lines[150:], lines):
        Path("log.csv").write_text("\n".join(["id,a,b,c,d,e,f", *part]))
        found.append(json.loads(run("monitor p log.csv --state s --json")))
    assert [(x["rows"], x["counted"]) for x in found] == [(100, True), (200, True), (300, True), (300, False)]


def test_stored_states_remember_their_rows():
    classifier = ts.load(STORED / "unknown_v1.safetensors")
    logits = torch.cat([(torch.arange(240.0).view(60, 4) ** 2 % 97 - 48) / 16, torch.randn(10, 4)])
    rows = ts.Outputs(logits=logits, labels=logits.argmax(1), ids=range(70))
    for name, labelled in [("monitor_v1_fed.state", 0), ("monitor_v2.state", 20)]:
        one, other = (ts.Monitor.load(STORED / name, classifier) for _ in range(2))
        assert one.update(ts.Outputs(logits=logits[:60].flip(0))).rows == (60, labelled)
        assert other.update(rows).update(rows).rows == (70, 70)

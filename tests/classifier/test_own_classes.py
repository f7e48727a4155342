"""Classes that are learned from features."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchsets as ts
from torchsets.calibration import _full

NAMES = ["ant", "bee", "cat", "dog"]
STORED = Path(__file__).parents[1] / "stored"


def embedded(rows, seed=0, gap=2.5, **more):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (rows,), generator=generator)
    features = gap * torch.eye(20)[labels] + torch.randn(rows, 20, generator=generator)
    return ts.Outputs(**{"features": features, "labels": labels, "classes": NAMES} | more)


def auto(rows, model=None, **options):
    return ts.auto(model, rows, progress=False, **options)


GOALS = [{"alpha": 0.1}, {"risk": 0.2}, {"alpha": 0.1, "risk": 0.05}]


def test_every_label_teaches_and_calibrates():
    rows, new = embedded(99), embedded(3000, 1)
    c = auto(rows, alpha=0.1)
    assert (c.summary.rows, c.summary.coverage, c.guarantees[0].limit) == ({"rule": 99}, 0.9, 0.1)
    found = c(ts.Outputs(features=new.features))
    assert found.classes == tuple(NAMES) and found.mask.equal(c(new.features).mask)
    assert found.mask.equal(ts.FullConformal(0.1).calibrate(rows.features, rows.labels)(new.features))
    result = c.evaluate(new)
    assert 0.83 < result.coverage < 0.96 and result.nll == result.model_nll < 0.8
    assert c.with_alpha(0.3).evaluate(new).coverage < 0.8
    assert not ts.Monitor(c).update(new).alarm
    assert ts.Monitor(c).update(ts.Outputs(features=embedded(500, 2, gap=0).features)).alarm


@pytest.mark.parametrize("goal", GOALS[:2])
def test_its_own_rows_cannot_confirm_it(goal):
    rows = embedded(200)
    c, new = auto(rows, **goal), embedded(900, 1)
    mixed = ts.Outputs(
        features=torch.cat([rows.features[:100].half().float(), new.features]),
        labels=torch.cat([rows.labels[:100], new.labels]),
    )
    for test, is_reused in ((rows, True), (mixed, True), (new, False)):
        assert ("seem to have calibrated" in str(c.evaluate(test).promises)) == is_reused


def test_copies_and_units_count_once():
    rows = embedded(60)
    c = auto(rows[[*range(60), *range(25)]], alpha=0.1)
    assert (c.summary.rows, c.summary.copies) == ({"rule": 60}, 25)
    assert c(embedded(99, 1)).mask.equal(auto(rows, alpha=0.1)(embedded(99, 1)).mask)
    c = auto(embedded(90, units=torch.arange(90) // 3), alpha=0.1)
    assert c.summary.rows == {"rule": 30} and "a new unit" in c.guarantees[0].text
    coarse = embedded(200).features[:, :4].sign()  # Equal by chance, and so no copies.
    assert auto(embedded(200, features=coarse), alpha=0.1).summary.copies == 0


def test_a_certificate_gets_the_rows_that_it_needs():
    for count, selector in ((100, 88), (200, 142), (300, 150)):
        rows = embedded(count, gap=9)
        c = auto(rows, risk=0.05)
        assert c.summary.rows == {"probe": count - selector, "selector": selector}
        assert c.calibrate(rows).summary.rows["selector"] == selector
    assert c(embedded(99, 1, gap=9)).accepted.all() and c.summary.risk == 0.05
    with pytest.raises(ValueError, match="the probe was trained on"):
        c.calibrate(rows[:200])


def test_many_rows_get_a_logistic_probe_and_a_choice(monkeypatch, tmp_path):
    monkeypatch.setattr(_full, "MOST_ROWS", 500)
    rows, new = embedded(2000), embedded(2000, 1)
    c = auto(rows, alpha=0.5)
    used = c.summary.rows
    assert (used["probe"], used["choice"], used["rule"]) == (1400, 280, 320) and "logistic" in c.summary.text
    assert 0.42 < c.evaluate(new).coverage < 0.58
    ts.save(c, tmp_path / "p")
    assert ts.load(tmp_path / "p").calibrate(rows)(new).mask.equal(c(new).mask)


@pytest.mark.parametrize("goal", GOALS)
def test_it_saves_loads_and_traces(goal, tmp_path):
    c, x = auto(embedded(400, gap=3.5), **goal), embedded(50, 1).features
    ts.save(c, tmp_path / "p")
    again, expected = ts.load(tmp_path / "p"), c(x)
    assert again.summary.text == c.summary.text
    program = torch.export.export(again, (x[:3],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    for found in (again(x), program.module()(x)):
        assert found.mask.equal(expected.mask) and found.accepted.equal(expected.accepted)


@pytest.mark.parametrize("name", ["full", "ridge", "logistic"])
def test_the_stored_files_answer_as_they_did(name):
    with np.load(STORED / "features_v1.npz") as file:
        found = ts.load(STORED / f"{name}_v1.safetensors")(file["features"])
        assert found.mask.tolist() == file[name].tolist()


def test_a_model_gives_the_features_and_its_own_classes_are_ignored(tmp_path):
    rows, model = embedded(80), nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 4))
    model.classes = NAMES[::-1]
    c = auto(
        [(rows.features, rows.labels)], model, alpha=0.1, outputs="features", features="1", classes=NAMES
    )
    collected = ts.SetClassifier(model, ts.rewards.TopK(1), features="1").collect([rows.features])
    assert c(rows.features).classes == tuple(NAMES) and c(collected).mask.equal(c(rows.features).mask)
    ts.save(c, tmp_path / "p")
    assert ts.load(tmp_path / "p", model)(rows.features).mask.equal(c(collected).mask)
    with pytest.raises(ValueError, match="another model"):
        c(ts.SetClassifier(model, ts.rewards.TopK(1), features="0").collect([rows.features]))


def test_labels_are_matched_by_name_and_a_class_may_have_none():
    c, new = auto(embedded(80, classes=[*NAMES, "eel"]), alpha=0.1), embedded(300, 1)
    assert "1 of the 5 classes had no label" in c.summary.text
    turned = ts.Outputs(features=new.features, labels=3 - new.labels, classes=NAMES[::-1])
    assert c.evaluate(turned).coverage == c.evaluate(new).coverage > 0.8
    with pytest.raises(ValueError, match="'fox' fits no class"):
        c.evaluate(embedded(50, classes=["fox", *NAMES[1:]]))


def test_mistakes_are_refused():
    rows = embedded(50)
    c = auto(rows, alpha=0.1)
    for call, words in [
        (lambda: c(ts.Outputs(logits=rows.features)), "no features in the Outputs"),
        (lambda: c(rows.features[:, 1:]), "got 19 features"),
        (lambda: c(rows.features * math.nan), "row 0 holds NaN"),
        (lambda: auto(ts.Outputs(features=rows.features), alpha=0.1), "no labels"),
        (lambda: auto(ts.Outputs(features=rows.features, labels=[0] * 50), alpha=0.1), "only one class"),
        (lambda: ts.SetClassifier(None, c.rule), 'give outputs="features"'),
        (lambda: ts.SetClassifier(None, c.rule, outputs="features", temperature=2), "takes no temperature"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    c.rule.ridge.points.mul_(-1)
    with pytest.raises(ts.NotCalibratedError, match="out of date"):
        c(rows)


def test_the_command_line_takes_embeddings(run, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, new = embedded(80), embedded(400, 1)
    names = np.array(NAMES)[rows.labels]
    np.savez("named.npz", features=rows.features, labels=names)
    np.save("bare.npy", rows.features)
    Path("labels.txt").write_text("\n".join(names))
    records = zip(rows.features.tolist(), names.tolist(), strict=True)
    Path("rows.jsonl").write_text("\n".join(json.dumps({"features": x, "label": y}) for x, y in records))
    new.save("new.npz")
    expected = auto(rows, alpha=0.1).evaluate(new).coverage
    for source in ("named.npz", "bare.npy --labels labels.txt --probe", "rows.jsonl --probe"):
        assert "FullConformal" in run(f"fit {source} -o p")
        assert json.loads(run("evaluate p new.npz --json"))["coverage"] == expected
    assert len(run("predict p bare.npy").splitlines()) == 80
    assert "trained on 56 rows" in run("fit named.npz --set rule.score.type=scores.APS -o p")
    ts.Outputs(logits=rows.features[:, :4], labels=rows.labels).save("scores.npz")
    refused("fit scores.npz --probe -o p", "there are no features in scores.npz")

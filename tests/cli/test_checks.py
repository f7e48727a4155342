"""What the command line refuses, so that what it prints is true; and work that it does not lose."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchsets as ts
from cli.test_folders import MODEL, photos  # noqa: F401
from cli.test_tables import lines
from samples import draw, honest
from torchsets.cli import _collect
from torchsets.data import _folders

NAMES = ["cat", "dog", "fox", "owl"]


def table(rows, **columns):
    scores = pd.DataFrame(rows.logits.softmax(1).numpy(), columns=NAMES)
    return scores.assign(label=np.array(NAMES)[rows.labels], **columns)


def visits():
    rows = honest(100, 4)[torch.arange(300) // 3]
    rows.logits += 0.3 * torch.randn(300, 4)
    return table(rows, id=np.arange(300), patient=[f"P{row // 3}" for row in range(300)])


def test_a_column_that_groups_alike_rows_needs_a_role(run, capsys):
    visits().to_csv("visits.csv", index=False)
    with pytest.raises(SystemExit):
        run("fit visits.csv -o p")
    assert "--unit-column patient" in capsys.readouterr().err and not Path("p").exists()
    assert "on 100 rows, one of each unit" in run("fit visits.csv --unit-column patient -o p")
    assert "for a random row of a new unit" in run("evaluate p visits.csv --unit-column patient")
    assert json.loads(run("monitor p visits.csv --unit-column patient --state s --json"))["rows"] == 100
    assert "on 300 rows" in run("fit visits.csv --ignore-column patient -o p")
    assert "Trusted: units" in run("fit visits.csv --trust units -o p")
    assert len(ts.Outputs.load("visits.csv", unit_column="patient").units.unique()) == 100


def test_units_beside_the_labels_or_in_an_array(run, refused):
    rows = visits()
    rows[["id", *NAMES]].to_csv("scores.csv", index=False)
    rows[["id", "label", "patient"]].to_csv("labels.csv", index=False, sep=";")
    assert "on 100 rows" in run("fit scores.csv --labels labels.csv --unit-column patient -o p")
    threshold = ts.load("p").rule.threshold
    rows[["id", "label", "patient"]][::-1].to_csv("labels.csv", index=False)
    assert "on 100 rows" in run("fit scores.csv --labels labels.csv --unit-column patient -o p")
    assert ts.load("p").rule.threshold == threshold
    refused("fit scores.csv --labels labels.csv -o p", "--unit-column patient")
    np.savez("a.npz", probs=rows[NAMES], labels=rows.label.map(NAMES.index), who=rows.patient.to_numpy(str))
    assert "on 100 rows" in run("fit a.npz --unit-column who -o p")
    refused("fit a.npz --unit-column patient -o p", "no array 'patient'")


def test_columns_that_group_rows_by_their_answer_or_by_chance_are_no_units(run):
    rows = honest(600, 4)
    more = {"guess": np.array(NAMES)[rows.logits.argmax(1)], "site": [f"s{row % 40}" for row in range(600)]}
    table(rows, **more).to_csv("t.csv", index=False)
    assert "on 600 rows" in run("fit t.csv -o p")


def test_a_label_column_that_is_the_prediction(run, capsys):
    rows = honest(300, 4)
    found = table(rows).rename(columns={"label": "diagnosis"})
    found.assign(Label=np.array(NAMES)[rows.logits.argmax(1)]).to_csv("t.csv", index=False)
    with pytest.raises(SystemExit):
        run("fit t.csv --risk 0.02 -o p")
    assert "own answers" in (error := capsys.readouterr().err) and "column diagnosis may hold them" in error


def test_a_risk_that_cannot_be_certified(run, refused):
    honest(300).save("rows.npz")
    for more in ("", "--auto", "--set selector.by=class"):
        refused(f"fit rows.npz --risk 0.01 {more} -o p", "No predictor was written")
    refused("fit rows.npz --risk 0.01 -o p", "They can certify --risk 0.")
    assert not Path("p").exists()
    assert "at least 90%" in run("fit rows.npz --risk 0.01 --alpha 0.1 -o p")
    assert "no threshold can be certified" in run.output.err


def test_a_risk_over_a_configs_selector_is_certified(run):
    honest(3000).save("rows.npz")
    Path("c.toml").write_text(
        'rule = {type = "rewards.TopK", k = 1}\nselector = {type = "Selector", risk = 0.5}'
    )
    assert "with 95% confidence" in run("fit rows.npz --config c.toml --risk 0.3 -o p")
    assert "not a guarantee" in run("fit rows.npz --risk 0.3 --delta none -o p")


def test_the_printed_answer_is_the_one_that_is_certified(run):
    new = honest(8000, 3)
    honest(5000, 3).save("rows.npz"), new.save("new.npz")
    Path("c.toml").write_text(
        'rule = {type = "rewards.CostMatrix", costs = [[0, 9, 9], [1, 0, 1], [1, 1, 0]]}'
    )
    run("fit rows.npz --config c.toml --risk 0.15 -o p")
    printed = zip(lines(run("predict p new.npz")), new.labels.tolist(), strict=True)
    wrong = np.mean([line["classes"] != [label] for line, label in printed if line["accepted"]])
    assert wrong < 0.15 and json.loads(run("evaluate p new.npz --json"))["risk"] == pytest.approx(wrong)
    run("fit rows.npz --risk 0.15 --alpha 0.3 --set rule.by=class -o p")
    printed = zip(lines(run("predict p new.npz")), new.logits.argmax(1).tolist(), strict=True)
    assert all(line["answer"] == (top if line["accepted"] else None) for line, top in printed)


def test_classes_that_are_ruled_out_after_the_fit(run, refused):
    probs = torch.randn(200, 4).softmax(1)
    ts.Outputs(probs=probs, labels=draw(probs), classes=NAMES).save("rows.npz")
    Path("some.txt").write_text("cat\ndog")
    run("fit rows.npz -o p")
    refused("predict p rows.npz --allowed some.txt", "fit --allowed")
    assert all(
        set(x["classes"]) <= {0, 1}
        for x in lines(run("predict p rows.npz --allowed some.txt --trust allowed"))
    )


def test_links_and_equal_files_count_once(run):
    for photo in sorted(Path("photos/bee").iterdir()):
        photo.with_name(f"link-{photo.name}").symlink_to(photo.name)
        shutil.copy(photo, photo.with_name(f"copy-{photo.name}"))
    run(f"collect photos {MODEL} -o a.npz")
    for source in (f"photos {MODEL}", "a.npz"):
        assert "Calibrated on 60 rows" in (text := run(f"fit {source} -o p")) and "Copies: 40 of" in text


@pytest.mark.parametrize("stop", [KeyboardInterrupt, MemoryError])
def test_collect_goes_on_where_it_stopped(stop, run, monkeypatch):
    command, read, read_image = f"collect photos {MODEL} --batch-size 8 --views 2", [], _folders.read_image
    run(f"{command} -o whole.npz")

    def reading(path, size):
        read.append(path)
        if len(read) == 45:
            raise stop
        return read_image(path, size)

    monkeypatch.setattr(_folders, "read_image", reading)
    with pytest.raises(SystemExit):
        run(f"{command} -o a.npz")
    run(f"{command} -o a.npz")
    assert len(read) == 45 + 20 and "which did 40 images" in run.output.err
    with np.load("a.npz") as found, np.load("whole.npz") as whole:
        assert list(found) == list(whole) and all(np.array_equal(found[name], whole[name]) for name in whole)
    assert not list(Path().glob(".*"))


def test_collect_takes_over_only_what_it_would_compute_alike(run, monkeypatch):
    with monkeypatch.context() as patch:  # As if it were killed at the very end.
        patch.setattr(_collect.shutil, "rmtree", lambda _: None)
        run(f"collect photos {MODEL} -o a.npz")
        run(f"collect photos {MODEL} -o a.npz")
        assert "did 60 images" in run.output.err
        run(f"collect photos {MODEL} --views 2 -o a.npz")
        assert "Going on" not in run.output.err
    shutil.copy("photos/bee/0.png", next(Path("photos/Tiger").iterdir()))
    run(f"collect photos {MODEL} -o a.npz")
    assert "did 59 images" in run.output.err
    run(f"collect photos {MODEL} -o b.npz")
    assert torch.allclose(ts.Outputs.load("a.npz").logits, ts.Outputs.load("b.npz").logits, atol=1e-5)

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm

import datafiles
import torchsets as ts
from torchsets._core import files

CLASSES = ["cat", "=dog", "café"]
COMMAND = "label pool.npz --risk 0.2 --budget 40 -o labels.csv"
TODO, STORED = Path("labels.todo.csv"), Path(__file__).parents[1] / "stored/labelling_v1.npz"
IDS = [f"{row:03}" for row in range(200)]


@pytest.fixture(autouse=True)
def pool(in_tmp):
    """Row r has the class r % 3, and the model is right about the first 180."""
    rows = np.arange(200)
    logits = np.eye(3)[(rows + (rows >= 180)) % 3] * (201 - rows[:, None]) / 16
    ts.Outputs(logits=logits, classes=CLASSES, ids=IDS).save("pool.npz")


def read(path="labels.csv"):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def write(path, lines, **options):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, lines[0], **options)
        writer.writeheader()
        writer.writerows(lines)


def answer(**options):
    """As a spreadsheet would save it, which takes the id 007 for the number 7."""
    lines = [x | {"id": int(x["row"]), "label": CLASSES[int(x["row"]) % 3]} for x in read(TODO)]
    write(TODO, [x | {"row": f"{x['row']}.0"} for x in lines[::-1]], **options)
    return lines


def by(who):
    return {int(x["row"]): x["label"].lstrip("'") for x in read() if x["labelled_by"] == who}


def test_rounds_go_on_until_the_model_labels_the_rest(run, refused):
    told = {}
    while "Done" not in (out := run(COMMAND)):
        told |= {int(x["row"]): x["label"] for x in answer(delimiter=";")}
    assert by("person") == told and len(told) <= 40 and not TODO.exists()
    assert f"at most 20% of the model's {len(by('model'))} labels" in out and len(by("model")) > 100
    assert {x["label"] for x in read()} <= {"cat", "'=dog", "café", ""}
    before = read()
    assert run(COMMAND) == out and read() == before
    refused("fit pool.npz --labels labels.csv -o p", "a model gave some of its labels")

    row = min(x for x in by("model") if x % 3)
    before[row]["label"] = "cat"
    write("labels.csv", before)
    run(COMMAND)
    assert by("person") == told | {row: "cat"}
    run("label pool.npz --risk 0.2 --budget 40 -o new.csv --labels labels.csv")
    assert sum(x["labelled_by"] == "person" for x in read("new.csv")) == len(told) + 1


def test_blanks_are_asked_for_again_and_mistakes_are_refused_by_row(run, refused):
    run(command := f"{COMMAND} --on-average")
    first, second, *rest = answer()
    write(TODO, [first | {"label": "cta"}, second, *rest])
    refused(command, f"labels.todo.csv: row {first['row']} ({IDS[first['id']]}) has the label 'cta'")
    write(TODO, [first | {"label": ""}, *rest])
    run(f"{command} --seed 5")
    assert [x["row"] for x in read(TODO)] == [first["row"], second["row"]] and not by("model")

    row = int(rest[0]["row"])
    write("other.csv", [{"id": IDS[row], "label": CLASSES[(row + 1) % 3]}])
    refused(f"{command} --labels other.csv", f"other.csv would change the label of row {row}")
    write("labels.csv", [x | {"label": CLASSES[(row + 1) % 3]} if x["id"] == IDS[row] else x for x in read()])
    run(f"{command} --labels other.csv")
    assert by("person")[row] == CLASSES[(row + 1) % 3] and "corrects 1 labels" in run.output.err
    refused(command.replace("0.2", "0.3"), "the audit was drawn for --risk 0.2")


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_killed_run_loses_no_label(run, monkeypatch, writes):
    run(command := f"{COMMAND} --on-average")
    told = {int(x["row"]): x["label"] for x in answer()}
    write(TODO, read(TODO)[1:])
    done, real = [], files.write_whole

    def killed(*arguments):
        if len(done) == writes:
            raise KeyboardInterrupt
        done.append(real(*arguments))

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(files, "write_whole", killed)
        run(command)
    run(command)
    assert by("person").items() < told.items() and len(by("person")) == len(told) - 1 == len(told) - len(
        read(TODO)
    )


def test_another_pool_and_a_file_of_the_users_are_refused(run, refused):
    Path("labels.csv").write_text("id,label\n000,cat\n")
    refused(COMMAND, "say --labels labels.csv and give another -o")
    Path("labels.csv").rename("mine.csv")
    run(f"{COMMAND} --labels mine.csv")
    assert by("person") == {0: "cat"}
    ts.Outputs.load("pool.npz")[:150].save("pool.npz")
    refused(COMMAND, "was begun with other rows")
    ts.Outputs(logits=np.eye(3), labels=[0, 1, 2]).save("pool.npz")
    refused(COMMAND, "has a label for every row")


@pytest.mark.parametrize("form", ["json", "json-min", "csv"])
def test_each_export_of_label_studio_comes_back(run, form):
    run(command := f"{COMMAND} --on-average")
    tasks, export = json.loads(Path("labels.todo.json").read_text()), []
    for number, task in enumerate(tasks, 1):
        name = CLASSES[int(task["data"]["item_id"]) % 3]
        result = {"from_name": "label", "to_name": "item", "type": "choices", "value": {"choices": [name]}}
        skipped, done = {"was_cancelled": True, "result": []}, {"was_cancelled": False, "result": [result]}
        annotations = [skipped] if number == 1 else [skipped, done] if number == 2 else [done]
        flat = task["data"] | {"id": number, "annotator": 1, "annotation_id": number, "lead_time": 1.5}
        if form == "json":
            export.append(task | {"id": number, "annotations": annotations, "predictions": [], "meta": {}})
        else:
            export += [flat | ({"label": name} if x["result"] else {}) for x in annotations]
    if form == "csv":
        write(path := "export.csv", [{"label": ""} | x for x in export])
    else:
        Path(path := "export.json").write_text(json.dumps(export))
    run(f"{command} --labels {path}")
    assert by("person") == {(row := int(x["data"]["item_id"])): CLASSES[row % 3] for x in tasks[1:]}
    assert [x["id"] for x in read(TODO)] == [tasks[0]["data"]["item_id"]]


def test_a_folder_is_run_through_the_model_once_for_classes_of_your_own(run, refused, monkeypatch):
    datafiles.write_folder(Path("photos"), ["dark", "light"], 6)
    Path("classes.txt").write_text("dark\nlight\n")
    network = timm.create_model("test_resnet")
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    command = (
        "label photos --model timm:test_resnet --size 32 --classes classes.txt --risk 0.2 --budget 8 -o l.csv"
    )
    refused(command, "add --probe")
    run(command := f"{command} --probe")
    task = json.loads(Path("l.todo.json").read_text())[0]["data"]
    assert task["image"] == f"/data/local-files/?d=photos/{task['item_id']}"
    assert '<Choice value="light"/>' in Path("l.todo.xml").read_text()

    monkeypatch.delattr(timm, "create_model")
    write(
        "old.csv", [{"image": task["image"], "id": 1, "choice": "dark", "annotator": 1, "annotation_id": 1}]
    )
    Path("classes.txt").write_text("dark\nlight\ngrey\n")
    run(f"{command} --labels old.csv")
    assert [(x["id"], x["label"]) for x in read("l.csv") if x["label"]] == [(task["item_id"], "dark")]
    shutil.copy("photos/dark/0.png", "photos/new.png")
    refused(command, "was begun with other rows")


def test_a_stored_state_gives_the_labels_that_it_gave(run):
    shutil.copy(STORED, "labels.state.npz")
    assert "a person labelled 29 and the model 157" in run(COMMAND)

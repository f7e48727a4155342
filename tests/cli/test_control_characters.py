"""A name cannot steer the terminal, and stays whole in data."""

import csv
import io
import json
import re
import sys

import pytest
import torch

import torchsets as ts
from samples import honest
from torchsets import cli
from torchsets._core import markup
from torchsets.taxonomy._matching import listed

NAMES = ["a\x1b[2J", "b\rFORGED", "c\nFORGED", "d\x9b1m\x85", "e\u202ecat\u2066", "f\x07\x7f\t猫"]
ESCAPED = [r"a\x1b[2J", r"b\rFORGED", r"c\nFORGED", r"d\x9b1m\x85", r"e\u202ecat\u2066", r"f\x07\x7f\t猫"]


def is_safe(text):
    return text.replace("\n", "").isprintable() and not re.search("^FORGED", text, re.MULTILINE)


@pytest.fixture(autouse=True)
def classifier(seeded, in_tmp):
    rule, selector = ts.Conformal(ts.scores.LAC(), 0.1, by="class"), ts.Selector(risk=0.4, delta=0.05)
    found = ts.SetClassifier(None, rule, selector=selector, loss="top1", classes=NAMES)
    ts.save(found.calibrate(honest(3000)), "p")
    rows = honest(600)
    rows.logits[:, :3] -= 9
    ts.Outputs(logits=rows.logits, labels=rows.labels, ids=NAMES * 100).save("new.npz")
    return found


def test_names_are_escaped_and_other_text_is_not():
    assert listed(NAMES) == ", ".join(ESCAPED)
    assert markup.as_text([{"a\n": "\x1b", "b": "c"}]) == "a\\n    b\n\\x1b   c"
    assert markup.printable(text := "é 猫 שלום می\u200cرود C:\\new") == text
    assert markup.printable("\udc9b") == r"\udc9b"  # A byte of a file's name that is not UTF-8.


def test_results_in_python(classifier):
    new = ts.Outputs.load("new.npz")
    for result in (classifier.evaluate(new), classifier.drift(new), ts.Monitor(classifier).update(new)):
        assert is_safe(str(result)) and any(name in str(result) for name in ESCAPED[:3])
    assert set(NAMES[:3]) <= {x["name"] for x in classifier.drift(new).moved_classes}


@pytest.mark.parametrize(
    "command", ["evaluate p new.npz", "evaluate p new.npz --unlabelled", "monitor p new.npz --state s"]
)
def test_commands(command, capsys):
    for more in ([], ["--json"]):
        try:
            cli.main(command.split() + more)
        except SystemExit as stop:
            assert stop.code == 3
        out, err = capsys.readouterr()
        assert is_safe(out + err) and (more or ESCAPED[0] in out)
    assert any(json.dumps(name)[1:-1] in out for name in NAMES)


@pytest.mark.parametrize("name, escaped", [*zip(NAMES, ESCAPED, strict=True)])
def test_mistakes(name, escaped, refused):
    refused(f"evaluate p '{name}.npz'", escaped)
    refused(f"evaluate p new.npz '{name}'", escaped)


def test_the_line_about_the_columns(run):
    rows = honest(60)
    with open("t.csv", "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        cells = zip(rows.logits.softmax(1).tolist(), rows.labels.tolist(), strict=True)
        csv.writer(file).writerows([[*"uvwxyz", "label", NAMES[0]], *([*p, y, "note"] for p, y in cells)])
    run("fit t.csv -o q")
    assert is_safe(run.output.err) and ESCAPED[0] in run.output.err


def test_predictions_keep_their_names_except_on_a_terminal(run, monkeypatch):
    ts.Outputs(logits=20 * torch.eye(6), ids=NAMES).save("sure.npz")
    found = run("predict p sure.npz")
    assert is_safe(found) and [json.loads(line)["names"] for line in found.splitlines()] == [
        [x] for x in NAMES
    ]
    for is_terminal, names in [(False, NAMES), (True, ESCAPED)]:
        monkeypatch.setattr(sys.stdout, "isatty", lambda is_terminal=is_terminal: is_terminal)
        rows = csv.DictReader(io.StringIO(run("predict p sure.npz --format csv"), newline=""))
        found = [(row["id"], row["names"].strip('"')) for row in rows]
        assert found == [(x, x) for x in names]


def test_a_summary_with_a_line_for_each_class(run):
    selector = ts.Selector(risk=0.5, delta=0.05, by="class")
    found = ts.SetClassifier(None, ts.rewards.TopK(1), selector=selector, classes=NAMES)
    rows = honest(6000)
    ts.save(found.calibrate(rows), "each"), rows.save("rows.npz")
    for text in (str(found.summary), str(found.evaluate(honest(300))), run("evaluate each new.npz")):
        assert is_safe(text) and all(name in text for name in ESCAPED)
    if sys.platform != "win32":
        run(f"fit rows.npz -o '{NAMES[0]}'")
        assert f"Wrote {ESCAPED[0]}" in run.output.err

"""The three commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torchsets as ts
from samples import honest, tagged, telling
from torchsets import cli, scores
from torchsets._core import extras

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def rows(seeded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = honest(400)
    rows.save("rows.npz")
    return rows


def test_evaluate_starts_with_its_verdict_and_strict_fails_on_a_broken_promise(run, refused, rows, capsys):
    run("fit rows.npz --alpha 0.2 -o p")
    good, bad = honest(2000), honest(2000)
    bad.labels[:1000] = 0
    for name, own in {"good": good, "bad": bad, "few": good[:20]}.items():
        own.save(f"{name}.npz")
    assert run("evaluate p good.npz --strict").startswith("Verdict: kept.\n  Kept: The set holds")
    assert run("evaluate p few.npz --strict --json").startswith('{"verdict": "too few rows", "promises"')
    assert run("evaluate p bad.npz").startswith("Verdict: broken.")
    with pytest.raises(SystemExit) as stop:
        run("evaluate p bad.npz --strict --json --report r.html")
    assert stop.value.code == 3 and json.loads(capsys.readouterr().out)["verdict"] == "broken"
    assert "Do not rely on it" in Path("r.html").read_text("utf-8")
    refused("evaluate p good.npz --strict --unlabelled", "takes labels")
    ts.save(ts.SetClassifier(None, ts.rewards.TopK(1)), "top")
    assert (
        "nothing is promised" in run("evaluate top bad.npz --strict") and "nothing to test" in run.output.err
    )


def test_fit_predict_and_evaluate_agree_with_the_library(run, rows):
    Path("classes.txt").write_bytes("\ufeffa/<b>\r\na/é 猫\r\nb/c\r\nb/d\r\nb/e\r\nb/e\r\n\r\n".encode())
    assert "at least 80%" in run("fit rows.npz -o p --alpha 0.2 --classes classes.txt")
    assert "Wrote p" in run.output.err
    names = ["<b>", "é 猫", "c", "d", "e", "e"]
    library = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.2), classes=names).calibrate(rows)
    expected, lines = library(rows), list(map(json.loads, run("predict p rows.npz").splitlines()))
    assert list(lines[0]) == ["row", "classes", "probs", "names", "uncertainty", "accepted"]
    assert [line["row"] for line in lines] == list(range(400))
    assert [line["classes"] for line in lines] == expected.sets()
    assert [line["names"] for line in lines] == expected.names()
    assert [line["uncertainty"] for line in lines] == expected.uncertainty.tolist()
    assert lines[7]["probs"] == expected.probs[7, lines[7]["classes"]].tolist()
    assert json.loads(run("evaluate p rows.npz --json --report r.html")) == dict(library.evaluate(rows))
    assert f"{library.evaluate(rows).coverage:.2%}" in run("evaluate p rows.npz")
    assert "&lt;b&gt;" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_every_format_gives_the_same(kind, run, rows):
    values = rows.logits if kind == "logits" else rows.logits.softmax(1)
    both = {kind: values, "labels": rows.labels}
    np.savez_compressed("a.npz", **both)
    np.savez("lone.npz", values)
    np.save("a.npy", np.asfortranarray(values.numpy().astype(">f4")))
    np.save("y.npy", rows.labels.numpy().astype("u1")[:, None])
    torch.save(both, "a.pt")
    torch.save(values.clone().requires_grad_(), "lone.pt")
    safetensors.torch.save_file(both, "a.safetensors")
    results = set()
    for file in (
        "a.npz",
        "a.pt",
        "a.safetensors",
        "a.npy --labels y.npy",
        "lone.pt --labels a.pt",
        "lone.npz --labels y.npy",
    ):
        results.add(
            (run(f"fit {file} -o p"), run(f"predict p {file.split()[0]}"), run(f"evaluate p {file} --json"))
        )
        assert ts.load("p").outputs == kind
    assert len(results) == 1


def test_without_labels_it_shows_drift(run, rows):
    run("fit rows.npz -o p")
    np.save("same.npy", honest(400).logits)
    np.save("blurred.npy", rows.logits / 2)
    assert "No drift" in run("evaluate p same.npy --report r.html")
    found = json.loads(run("evaluate p blurred.npy --json"))
    assert (
        found["drifted"] and found["mean_size"] > found["calibration_mean_size"] and "coverage" not in found
    )


def test_the_configs_of_the_recipes_and_every_part(run, refused):
    telling(1500).save("rich.npz")
    recipe = f"fit rich.npz -o p --config {ROOT / 'configs/evaluate.toml'}"
    refused(recipe, "--name: top1, f1, lac")
    assert "Trained on 1200 rows" in run(f"{recipe} --name top1_risk_sele --set selector.risk=0.2")
    assert "risk of the accepted" in run("evaluate p rich.npz")
    assert "Within each class" in run("fit rich.npz -o p --set rule.by=class")
    Path("tree.txt").write_text("a/x/1\na/x/2\na/y/3\nb/4\nb/5\nb/6\n")
    Path("c.toml").write_text(
        'taxonomy = "tree.txt"\ntemperature = "fit"\n[rule]\ntype = "Conformal"\nalpha = 0.3\n'
        'score = { type = "scores.Ancestor" }\nby = { type = "Taxonomy.cut", depth = 1 }\n'
    )
    summary = run("fit rich.npz -o p --config c.toml --alpha 0.05")
    assert "Within each block" in summary and "95%" in summary and "Temperature: " in summary
    tagged(300).save("tags.npz")
    assert "all true labels" in run("fit tags.npz -o p")
    assert "labels missed" in run("evaluate p tags.npz --report r.html")


def test_a_predictor_that_had_a_model_takes_its_outputs(run, rows):
    classifier = ts.SetClassifier(nn.PReLU(init=1), ts.Conformal(scores.APS(), 0.1)).calibrate(rows)
    ts.save(classifier, "p")
    assert json.loads(run("evaluate p rows.npz --json")) == dict(classifier.evaluate(rows))


def test_warnings_and_refusals_are_one_line(run, refused, rows):
    rows[:8].save("few.npz")
    run("fit few.npz -o p")
    assert "torchsets: warning: --alpha 0.1 needs at least 9 rows" in run.output.err.splitlines()[0]
    np.savez("twice.npz", logits=rows.logits.softmax(1), labels=rows.labels)
    refused("fit twice.npz -o p", "look like probabilities")
    np.save("none.npy", np.zeros((0, 6)))
    assert run("predict p none.npy") == ""


def spoiled(x, value):
    x = x.clone()
    x[17, 2] = value
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda z, y: {"logits": z, "labels": y + 1}, "must lie in 0..5"),
        (lambda z, y: {"logits": z, "labels": y[:-1]}, "shape [400]"),
        (lambda z, y: {"logits": z, "labels": np.char.add("k", y.numpy().astype(str))}, "with --classes"),
        (lambda z, y: {"logits": z, "labels": y.float()}, "must be integers"),
        (lambda z, y: {"logits": z}, "--labels"),
        (lambda z, y: {"logits": z[:0], "labels": y[:0]}, "no rows"),
        (lambda z, y: {"logits": spoiled(z, torch.nan), "labels": y}, "row 17"),
        (lambda z, y: {"x": spoiled(z.softmax(1), -1)}, "row 17"),
        (lambda z, y: {"logits": z[:, :1], "labels": y}, "0..1 for 2 classes"),
        (lambda z, y: {"probs": z, "labels": y}, "apply softmax"),
        (lambda z, y: {"scores": z, "targets": y}, "no array named logits or probs"),
        (lambda z, y: {"logits": np.array([None])}, "'logits' has the dtype object"),
        (lambda z, y: {"logits": np.zeros((1, 10**6 + 1), "f2")}, "limit of 1000000 classes"),
        (lambda z, y: {"logits": z, "format_version": "one"}, "format"),
    ],
)
def test_bad_outputs(change, message, rows, refused):
    np.savez("bad.npz", **change(rows.logits, rows.labels))
    refused("fit bad.npz -o p", message)
    assert not Path("p").exists()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_mistakes(run, refused, rows, monkeypatch):
    run("fit rows.npz -o p")
    before = Path("p").read_bytes()
    honest(9, 5).save("five.npz")
    np.save("probs.npy", rows.logits.softmax(1))
    torch.save({"logits": Payload()}, "code.pt")
    for name in ("cut.npz", "cut.npy", "cut.pt", "cut.safetensors", "a.xlsx"):
        Path(name).write_bytes(before[:50])
    Path("c.toml").write_text('[rule]\ntype = "Conformal"\nalfa = 0.1')
    Path("empty.toml").touch()
    Path("two.txt").write_text("a\nb\n")
    for command, message in [
        ("", "required"),
        ("fit rows.npz", "-o"),
        ("fit rows.npz -o p --alpha ten", "invalid float"),
        ("fit rows.npz -o p --alpha 10", "alpha must lie in (0, 1)"),
        ("fit rows.npz -o p --alpha nan", "alpha must lie in (0, 1)"),
        ("fit rows.npz -o p --config c.toml", "unknown key 'alfa'; the keys are score, alpha"),
        ("fit rows.npz -o p --classes two.txt", "got 6 classes, but two.txt has 2"),
        ("fit rows.npz -o p --config empty.toml", "holds no settings"),
        ("fit rows.npz -o rows.npz", "also an input"),
        ("fit rows.npz -o nowhere/p", "the folder nowhere does not exist"),
        ("fit missing.npz -o p", "missing.npz: No such file"),
        ("fit a.xlsx -o p", "must be an .npz"),
        *((f"fit cut.{suffix} -o p", "is truncated") for suffix in ("npz", "npy", "pt", "safetensors")),
        ("predict p code.pt", "not a tensor or a dict of tensors"),
        ("predict p five.npz", "got 5 classes, but the calibration has 6"),
        ("predict p probs.npy", "holds probs, but the predictor takes logits"),
        ("predict rows.npz p", "not a torchsets predictor"),
        ("predict cut.safetensors rows.npz", "truncated"),
        ("evaluate p rows.npz --report p", "also an input"),
    ]:
        refused(command, message)
    assert Path("p").read_bytes() == before and not Path("ran").exists()
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "matplotlib" else name)
    refused("evaluate p rows.npz --report r.html", "pip install matplotlib")


@pytest.mark.parametrize("command", ["", "fit", "predict", "evaluate"])
def test_help_shows_an_example(command, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main([*command.split(), "--help"])
    assert stop.value.code == 0 and f"example:\n  torchsets {command}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_closed_pipe_is_quiet(run):
    run("fit rows.npz -o p")
    honest(20000).save("many.npz")
    command = [sys.executable, "-m", "torchsets", "predict", Path("p").resolve(), Path("many.npz").resolve()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as process:
        assert json.loads(process.stdout.readline())["row"] == 0
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 0

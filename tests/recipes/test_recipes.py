"""Every config through its recipe, on small local files and with untrained backbones."""

import json
import runpy
import shutil
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

import answers
import compare_heads
import compare_views
import datafiles
import demo
import evaluate
import monitor
import synthetic
import torchsets as ts
import train
import triage
from samples import honest
from torchsets import cli, config, recipes
from torchsets.data._folders import Images

ROOT = Path(__file__).parents[2]
PAIRS = {
    "train_cifar10": "evaluate",
    "train_cifar100": "evaluate_cifar100",
    "train_fashion_mnist": "evaluate",
    "train_folder": "evaluate",
}
QUICK = [
    "output=run",
    "model.pretrained=false",
    "data.size=32",
    "training.epochs=1",
    "training.l2=[0.1, 0.01]",
]

# These runs have too few rows for some targets.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:no threshold meets", "ignore:the head's .* training rows", "ignore:alpha=.* needs"
    ),
]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(recipe, name, *overrides):
    recipe.main(config.settings(recipe.Settings, config.read(ROOT / "configs" / f"{name}.toml", overrides)))


def results():
    return json.loads(Path("run/results.json").read_text())


def test_every_config_is_tested():
    assert {path.stem for path in (ROOT / "configs").glob("*.toml")} == {
        *PAIRS,
        *PAIRS.values(),
        "simplex",
        "compare_views",
        "case_study",
        "compare_heads",
        "synthetic",
        "triage",
        "answers",
        "quantize",
        "monitor",
    }


@pytest.mark.parametrize("name", PAIRS)
def test_train_then_evaluate(name, tmp_path, monkeypatch, capsys):
    blocks = config.read(ROOT / "configs/evaluate_cifar100.toml")["taxonomy"]
    root = tmp_path / "data"
    datafiles.place_cifar(datasets.CIFAR100, sorted(sum(blocks.values(), [])), root, monkeypatch)
    datafiles.place_cifar(datasets.CIFAR10, list("abcdefghij"), root, monkeypatch)
    datafiles.place_fashion_mnist(root, monkeypatch)
    datafiles.write_folder(Path("data/images"), ["cat", "crème brûlée", "dog"], 150)

    run(train, name, *QUICK)
    heldout = ts.Outputs.load("run/heldout.npz")
    assert (
        len(heldout.features) == len(heldout.labels) > 0 and len(heldout.classes) == heldout.logits.shape[1]
    )
    run(evaluate, PAIRS[name], "run=run")
    stored = results()
    assert list(stored) == list(config.read(ROOT / "configs" / f"{PAIRS[name]}.toml")["predictors"])
    assert stored["top1"]["mean_size"] == 1 and stored["lac"]["coverage"] > 0.7
    assert Path("run/results.txt").read_text() in capsys.readouterr().out
    assert f"{stored['lac']['coverage']:.2%}" in Path("run/report.html").read_text("utf-8")
    monkeypatch.setattr(evaluate.report, "write", lambda *_, **__: None)
    run(evaluate, PAIRS[name], "run=run", "source=model")
    assert results() == stored
    if name == "train_folder":
        capsys.readouterr()
        cli.main(["evaluate", "run/predictors/top1_risk_sele.safetensors", "data/images", "--json"])
        assert json.loads(capsys.readouterr().out)["rows"] == 150


@pytest.mark.parametrize("mode", ["probe", "finetune"])
def test_training_learns_and_never_sees_the_held_out_images(mode, monkeypatch):
    datafiles.write_folder(Path("data/images"), ["dark", "light"], 100)
    read, get = [], Images.__getitem__
    monkeypatch.setattr(Images, "__getitem__", lambda self, i: read.append(i) or get(self, i))
    more = [f"training.mode={mode}", "training.epochs=10", "data.batch_size=8", "model.name=test_resnet"]
    run(train, "train_folder", *QUICK, *more)
    trained_on, measured_on = set(read[:-60]), set(read[-60:])
    assert (len(trained_on), len(measured_on), len(trained_on | measured_on)) == (40, 60, 100)
    test = ts.Outputs.load("run/test.npz")
    assert (test.logits.argmax(1) == test.labels).float().mean() > 0.9

    with pytest.raises(ValueError, match="overwrite=true"):
        run(train, "train_folder", *QUICK)
    shutil.copy("data/images/dark/0.png", "data/images/dark/new.png")
    with pytest.raises(ValueError, match="changed since training"):
        run(evaluate, "evaluate", "run=run", "source=model")


def test_compare_views_and_heads(monkeypatch):
    datafiles.write_folder(Path("data/images"), ["dark", "grey", "light"], 150)
    run(train, "train_folder", *QUICK, "model.name=test_resnet")
    with warnings.catch_warnings(action="ignore"):  # So few rows may have no best temperature.
        run(compare_views, "compare_views", "run=run", "views.count=3")
    plain, viewed = (ts.Outputs.load(f"run/{name}.npz") for name in ("test", "test_views"))
    assert viewed.view_logits.shape == (30, 3, 3) and torch.equal(viewed.view_logits[:, 0], plain.logits)
    first = Path("run/views.txt").read_text().splitlines()[3].split()
    top1 = (plain.logits.argmax(1) == plain.labels).double().mean()
    assert first[:4] == ["first", "1", "1", f"{top1:.2%}"] and first[-1] == "0.0%"
    with pytest.raises(ValueError, match="views must be a list"):
        run(compare_views, "compare_views", "run=run", "views=4")

    monkeypatch.setattr(compare_heads, "RESAMPLES", 5)
    run(compare_heads, "compare_heads", "run=run", "seeds=[0]")
    lines = Path("run/heads.txt").read_text().splitlines()
    softmax = ts.SetClassifier(None, ts.rewards.TopK(1)).evaluate(plain).aurc
    assert lines[3].split()[3] == f"{softmax:.2%}" and len(lines) == 19


@pytest.mark.filterwarnings("ignore:no threshold can be certified")
def test_the_triage(monkeypatch, capsys):
    for folder in ("heldout", "test"):
        datafiles.write_folder(Path(folder), ["dark", "grey", "light"], 240)
    monkeypatch.setattr(ts, "pretrained", partial(ts.pretrained, untrained=True))
    run(triage, "triage", "heldout=heldout", "test=test", "model=timm:test_resnet", "size=32", "risk=0.3")
    row = next(x for x in capsys.readouterr().out.splitlines() if x.startswith("one for each side"))
    assert float(row.split()[4].rstrip("%")) > 50 and Path("runs/triage/triage.png").stat().st_size > 10000
    assert ts.load("runs/triage/predictor.safetensors", stored_outputs=True).rule.by == "accepted"


def test_the_answers(monkeypatch, capsys):
    for folder in ("heldout", "test"):
        datafiles.write_folder(Path(folder), ["dark", "grey", "light"], 150)
    Path("tree.txt").write_text("dim/dark\ndim/grey\nbright/light\n")
    Path("costs.csv").write_text("true,answer,cost\ndim,light,9\n")
    monkeypatch.setattr(ts, "pretrained", partial(ts.pretrained, untrained=True))
    monkeypatch.setattr(answers.report, "write", lambda *_, **__: None)
    files = "heldout=heldout", "test=test", "tree=tree.txt", "costs=costs.csv"
    run(answers, "answers", *files, "model=timm:test_resnet", "size=32", "risk=0.3")
    assert "A row costs" in capsys.readouterr().out and Path("runs/answers/answers.png").stat().st_size > 9000
    assert ts.load("runs/answers/costs.safetensors", stored_outputs=True).rule.costs[1] == (1, 0, 9)


@pytest.mark.filterwarnings("ignore:no threshold can be certified", "ignore:.*is at chance")
def test_the_monitor(tmp_path, monkeypatch, capsys):
    datafiles.place_fashion_mnist(tmp_path / "data", monkeypatch)
    run(monitor, "monitor", "heldout=60", "quiet=25", "changed=50", "epochs=1")
    assert capsys.readouterr().out.count("Watched with labels") == 4
    assert Path("runs/monitor/monitor.png").stat().st_size > 10000
    plain, mirrored = (
        ts.Outputs.load(f"runs/monitor/{name}.npz").logits for name in ("unchanged", "mirrored")
    )
    assert torch.equal(plain[:25], mirrored[:25]) and not torch.equal(plain[25:], mirrored[25:])


def test_the_synthetic_study():
    run(synthetic, "synthetic", "output=run", "seeds=[0]", "test_rows=10000")
    assert {path.name for path in Path("run").iterdir()} == {"aurc.txt", "curves.png", "contours.png"}
    first, second = (
        [float(cell[:-1]) for cell in line.split()[2:]]
        for line in Path("run/aurc.txt").read_text().splitlines()[3:]
    )
    assert first == pytest.approx([11.24, 11.24, 8.78, 8.42], abs=1)
    assert second == pytest.approx([50.17, 15.59, 8.64, 7.53], rel=0.15)


def test_bad_folders_and_models():
    datafiles.write_folder(Path("all/train"), ["a", "b"], 20)
    datafiles.write_folder(Path("all/test"), ["a", "c"], 20)
    for data, message in [
        (recipes.Data("folder", "all/train", "all/test"), r"only one has \['b', 'c'\]"),
        (recipes.Data("folder", "all/train", "all/train"), "test_root is data.root"),
        (recipes.Data("folder", "all"), "are splits"),
        (recipes.Data("folder", "all/train", heldout=0.8), "too few images"),
    ]:
        with pytest.raises(ValueError, match=message):
            recipes.Splits(data, ts.pretrained("timm:test_resnet", untrained=True), 0)
    for override, message in {
        "model.layer=head": "which is 'fc'",
        "model.name=resnet-18": "not a timm",
    }.items():
        with pytest.raises(ValueError, match=message):
            run(train, "train_folder", *QUICK, override)


def test_outputs_from_elsewhere_and_a_class_file():
    for name in ("a", "b"):
        rows = honest(600, 3)
        np.savez(name, probs=rows.logits.softmax(1).numpy(), labels=rows.labels.numpy())
    Path("classes.txt").write_text("x/a\nx/b\ny/c\n")
    files = ["run=run", "heldout=a.npz", "test=b.npz"]
    run(evaluate, "evaluate", *files, "taxonomy=classes.txt")
    wrong = ((rows.logits.argmax(1) == 2) != (rows.labels == 2)).double().mean()
    assert results()["top1"]["wrong_block"] == pytest.approx(wrong)
    with pytest.raises(ValueError, match="do not name their classes"):
        run(evaluate, "evaluate_cifar100", *files)
    with pytest.raises(ValueError, match="one file"):
        run(evaluate, "evaluate", *files, "test=a.npz")


def test_a_mistake_on_the_command_line_gives_one_line():
    command = [sys.executable, ROOT / "recipes/train.py", ROOT / "configs/train_folder.toml", "data.szie=8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert (
        result.stderr.startswith("train.py: config.data: unknown key 'szie'")
        and result.stderr.count("\n") == 1
    )


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.py")), ids=lambda path: path.name)
def test_a_recipe_needs_no_other(recipe):
    if recipe.stem == "quantize":  # ONNX aborts if it is forgotten below, and then imported again.
        pytest.importorskip("onnxruntime.quantization")
    others = [path.stem for path in recipe.parent.glob("*.py")]
    with mock.patch.dict(sys.modules, dict.fromkeys(others)):
        assert callable(runpy.run_path(shutil.copy(recipe, "alone.py"))["main"])


def test_demo(capsys):
    pytest.importorskip("onnxruntime")
    demo.main()
    lines = capsys.readouterr().out.splitlines()
    assert "95% sets, by shape" in Path("runs/demo/report.html").read_text("utf-8")
    assert lines[-1].endswith("predictor.onnx") and Path(lines[-1].split()[-1]).is_file()
    assert ts.load("runs/demo/predictor.safetensors", stored_outputs=True).selector.risk == 0.05
    coverage = next(line for line in lines if line.startswith("95% sets  ")).split()[2]
    assert float(coverage.rstrip("%")) == pytest.approx(95, abs=3)
    assert any(line.split()[:5] == ["coverage", "set", "size", "accepted", "risk"] for line in lines)
    plain, auto = (next(x for x in lines if x.startswith(name)) for name in ("95% sets  ", "95% sets, auto"))
    assert float(auto.split()[4]) < 0.9 * float(plain.split()[3])


def test_an_int8_model_is_calibrated_and_exported_as_it_is(capsys, monkeypatch):
    onnxruntime, quantize = pytest.importorskip("onnxruntime"), pytest.importorskip("quantize")
    layers = torch.nn.Conv2d(3, 4, 3, 2), torch.nn.Flatten(), torch.nn.Linear(4 * 7 * 7, 1000)
    monkeypatch.setattr("torchvision.models.get_model", lambda *_, **__: torch.nn.Sequential(*layers))
    datafiles.write_folder(Path("photos"), ["ant", "bee", "cod"], 150)
    run(quantize, "quantize", "model=torchvision:resnet18", "data.size=16", "check_photos=20")
    lines = capsys.readouterr().out.splitlines()
    assert [x.split()[-1] for x in lines if x.startswith(("float32", "int8"))] == ["100.0%"] * 2

    session = onnxruntime.InferenceSession(lines[-1].split()[-1])
    classifier = ts.load("runs/quantize/int8.safetensors")
    about = session.get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == ["ant", "bee", "cod"]
    assert json.loads(about["draft"]) == [classifier.model.preprocess.origin.reduced_to] * 2
    for shape in ((1, 9, 31), (3, 90, 20)):
        photos = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        expected = classifier(torch.stack([classifier.model.preprocess(Image.fromarray(x)) for x in photos]))
        assert np.allclose(session.run(["probs"], {"image": photos})[0], expected.probs, atol=1e-5)

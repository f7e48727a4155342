"""From a model's name and a folder to a deployed predictor."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import datafiles
import torchsets as ts
from cli.test_tables import lines
from data.test_models import hugging_face

MODEL = "--model timm:test_resnet --checkpoint w.safetensors --size 16 --workers 0"


@pytest.fixture(autouse=True)
def photos(seeded, in_tmp):
    datafiles.write_folder(Path("photos"), ["bee", "Tiger", "n04389033"], 60)
    state = timm.create_model("test_resnet").state_dict()
    state["fc.bias"][[292, 309, 847]] += 9
    save_file(state, "w.safetensors")


def test_fit_predict_and_evaluate(run, refused):
    assert "at least 80%" in run(
        f"fit photos {MODEL} --alpha 0.2 --views 2 --batch-size 16 --device cpu -o p"
    )
    assert "3 of the model's 1000 classes" in run.output.err and "--allowed" in run.output.err
    Image.new("RGB", (9, 9)).save("one.jpg")
    found, classifier = lines(run("predict p photos/bee one.jpg --batch-size 8")), ts.load("p")
    assert [line["row"] for line in found] == list(range(21)) and found[-1]["path"] == "one.jpg"
    x = torch.stack([classifier.model.preprocess(Image.open(line["path"])) for line in found])
    assert [line["names"] for line in found] == classifier(x).names() and len(classifier.views) == 2
    assert json.loads(run("evaluate p photos --json --report page.html"))["coverage"] >= 0.8
    assert "calibration_rows" in run("evaluate p photos/bee --json")
    assert 'src="./photos/' in Path("page.html").read_text("utf-8")
    shutil.move("w.safetensors", "moved.safetensors")
    refused("predict p one.jpg", "--checkpoint")
    assert (
        lines(run("predict p one.jpg --checkpoint moved.safetensors"))[0]["classes"] == found[-1]["classes"]
    )
    save_file(timm.create_model("test_resnet").state_dict(), "w.safetensors")
    refused("predict p one.jpg", "weights differ")


def test_collected_outputs_remember_their_model(run, refused):
    Path("allowed.txt").write_text("bee\ntiger\ntank\n")
    run(f"collect photos {MODEL} --views 2 -o a.npz")
    run("fit a.npz --allowed allowed.txt -o p")
    run(f"fit photos {MODEL} --views 2 --allowed allowed.txt -o q")
    assert run("predict p photos") == run("predict p a.npz") == run("predict q a.npz")
    run(f"collect photos {MODEL} --views 2 --size 24 -o b.npz")
    refused("evaluate p b.npz", "another model or preprocessing")


def test_a_probe_is_stored_with_the_predictor(run, refused):
    shutil.move("photos/bee", "photos/my own")
    refused(
        f"fit photos {MODEL} -o p", "'my own' fits no class. For classes of your own, train a probe (--probe)"
    )
    Path("map.toml").write_text('"my own" = "bee"')
    assert "on 60 rows" in run(f"fit photos {MODEL} --map map.toml -o p")
    Path("classes.txt").write_text("light/n04389033\ndark/my own\ndark/Tiger")
    assert "Calibrated on 60 rows" in run(f"fit photos {MODEL} --probe --classes classes.txt -o p")
    found = lines(run("predict p photos --nodes"))
    assert sum(line["nodes"] == [Path(line["path"]).parent.name] for line in found) > 40
    assert json.loads(run("evaluate p photos --json"))["coverage"] > 0.7


def test_a_probe_learns_the_same_from_a_folder_and_from_a_collected_file(run):
    def names(predictor, source):
        return [sorted(line["names"]) for line in lines(run(f"predict {predictor} {source}"))]

    run(f"fit photos {MODEL} --views 2 --probe -o p")
    run(f"collect photos {MODEL} --views 2 --probe -o own.npz")
    run(f"collect photos {MODEL} --views 2 -o known.npz")
    run("fit own.npz -o q")
    assert names("p", "photos") == names("p", "known.npz") == names("q", "photos")
    assert "for 3 classes" in (run("fit known.npz --probe -o r"), run.output.err)[1]
    found = json.loads(run("evaluate r known.npz --json --report page.html"))
    assert found["coverage"] > 0.7 and "seem to have calibrated" in str(found)
    assert "trained on 30 rows" in run("fit own.npz --risk 0.5 -o r")


def test_a_class_file_names_the_models_classes(run, refused):
    info = timm.data.ImageNetInfo()
    names = [f"group {at % 2}/class {at}.{key}" for at, key in enumerate(info.label_names())]
    Path("classes.txt").write_text("\n".join(reversed(names)))
    run(f"fit photos {MODEL} --classes classes.txt -o p")
    assert ts.load("p").classes[309] == "class 309.n02206856"
    assert json.loads(run("evaluate p photos --json"))["coverage"] >= 0.9


def test_a_hugging_face_backbone(run, refused):
    hugging_face().vit.save_pretrained("vit")
    transformers.ViTImageProcessor(size=32).save_pretrained("vit")
    with pytest.raises(SystemExit):
        run("fit photos --model hf:vit -o p")
    run("fit photos --model hf:vit --probe --workers 0 -o p")
    assert "no classes to match" in run.output.err and len(lines(run("predict p photos/bee"))) == 20


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit photos -o p", "images need a model"),
        (f"fit photos/bee {MODEL} -o p", "has no labels"),
        (f"fit photos {MODEL} --device warp -o p", "device 'warp' is not available"),
        (f"fit photos {MODEL} --alpha 5 -o p", "alpha must lie in"),
        (f"fit photos {MODEL} -o w.safetensors", "also an input"),
        (f"fit w.safetensors {MODEL} -o p", "--model is for a folder"),
        (f"collect photos {MODEL} -o a.csv", "must end in .npz"),
        (f"collect missing.jpg {MODEL} -o a.npz", "missing.jpg: No such file"),
    ],
)
def test_mistakes(command, message, refused):
    refused(command, message)


def test_collected_outputs_move_with_their_checkpoint(run, tmp_path, monkeypatch):
    Path("project/out").mkdir(parents=True)
    shutil.move("w.safetensors", "project")
    run(f"collect photos {MODEL} --checkpoint project/w.safetensors -o project/a.npz")
    assert tmp_path.name.encode("utf-32-le") not in Path("project/a.npz").read_bytes()
    shutil.move("project", "moved")
    assert ts.Outputs.load("moved/a.npz").origin.checkpoint == str(tmp_path / "moved/w.safetensors")
    run("fit moved/a.npz -o moved/out/p")
    assert tmp_path.name.encode() not in Path("moved/out/p").read_bytes()
    monkeypatch.chdir("photos")
    assert len(lines(run("predict ../moved/out/p bee --workers 0"))) == 20


def test_a_models_weights_are_not_overwritten(refused):
    Path("vit").mkdir()  # It has no config, so the refusal comes before the model is read.
    shutil.move("w.safetensors", "vit/model.safetensors")
    refused("fit photos --model hf:vit -o vit/model.safetensors", "it would be lost")

"""An architecture of the user's own, and a model with one output."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import datafiles
import torchsets as ts

TOP = ts.rewards.TopK(1)
CODE = """
import pathlib, torch
from torchvision.transforms import v2

pathlib.Path("imported").touch()

def build():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2))

def complete():
    model = build()
    model.load_state_dict(torch.load("w.pt"))
    floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    vars(model).update(classes=["dark", "light"], preprocess=v2.Compose([v2.Resize((8, 8)), *floats]))
    return model
"""
WEIGHT, BIAS = torch.tensor([[-4.0] * 3, [4.0] * 3]), torch.tensor([3.5, -3.5])


def network():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)).eval()
    model.load_state_dict({"2.weight": WEIGHT, "2.bias": BIAS})
    return model


def write_onnx(path, shape, kind=onnx.TensorProto.FLOAT, axes=(2, 3), weight=WEIGHT, **more):
    make = onnx.helper
    nodes = [
        make.make_node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
        make.make_node("ReduceMean", ["floats"], ["means"], axes=axes, keepdims=0),
        make.make_node("Gemm", ["means", "weight", "bias"], ["y"], transB=1),
    ]
    tensors = [
        onnx.numpy_helper.from_array(x.numpy(), name) for name, x in (("weight", weight), ("bias", BIAS))
    ]
    ends = (
        [make.make_tensor_value_info("x", kind, shape)],
        [make.make_tensor_value_info("y", 1, [shape[0], 2])],
    )
    graph = make.make_graph(nodes, "net", *ends, tensors)
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 13)], ir_version=8), path, **more)


@pytest.fixture(autouse=True)
def runtime(request):
    """Python 3.15 has no ONNX Runtime yet."""
    if "onnx" in request.node.name or "export" in request.node.name:
        pytest.importorskip("onnxruntime")


@pytest.fixture(autouse=True)
def files(in_tmp, monkeypatch):
    datafiles.write_folder(Path("photos"), ["dark", "light"], 30)
    Path("classes.txt").write_text("dark\nlight")
    Path("my_net.py").write_text(CODE)
    torch.save(network().state_dict(), "w.pt")
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x])
    yield
    sys.modules.pop("my_net", None)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("net.pt2", "--classes classes.txt"),
        ("net.onnx", "--classes classes.txt"),
        ("py:my_net:build", "--classes classes.txt --checkpoint w.pt --size 8 --mean 0.1 --std 0.9,0.9,0.9"),
        ("py:my_net:complete", ""),
    ],
)
def test_every_command_takes_a_model_of_the_users(name, more, run, refused):
    write_onnx("net.onnx", [4, 3, 8, 8])
    if name == "net.pt2":
        torch.export.save(torch.export.export(network(), (torch.ones(4, 3, 8, 8),)), name)
    said = (
        "less the mean [0.1, 0.1, 0.1]" if "--mean" in more else "8 x 8 pixels, in RGB from 0 to 1, not norm"
    )
    assert (said in run(f"fit photos --model {name} {more} --alpha 0.2 -o p")) == bool(more)
    run(f"collect photos --model {name} {more} --batch-size 7 -o a.npz")
    assert (said in run.output.err) == bool(more)
    run("fit a.npz --alpha 0.2 -o q")
    rows, typed = ts.Outputs.load("a.npz"), "" if name == "net.onnx" else f"--model {name}"
    assert torch.equal(rows.logits.argmax(1), rows.labels) and rows.classes == ("dark", "light")
    sys.modules.pop("my_net", None), Path("imported").unlink(missing_ok=True)
    if typed:
        refused("predict p photos", name)
        refused("predict q photos", "add --model")
        with pytest.raises(ValueError, match="runs as code.*ts.pretrained"):
            ts.load("p")
    expected = [json.loads(line)["names"] for line in run("predict p a.npz").splitlines()]
    assert not Path("imported").exists()
    assert [json.loads(line)["names"] for line in run(f"predict q photos {typed}").splitlines()] == expected
    assert json.loads(run(f"evaluate p photos {typed} --json"))["coverage"] >= 0.8
    Path("new").mkdir(), Image.new("RGB", (9, 9)).save("new/1.png")
    run(f"monitor p new {typed} --state s")
    assert Path("s").exists()


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # From torch 2.12's own loader.
def test_the_layouts_of_an_export():
    x = torch.randint(256, (5, 3, 6, 10)) / 255
    write_onnx("free.onnx", ["B", 3, "H", "W"])
    write_onnx("last.onnx", [1, 6, 10, 3], onnx.TensorProto.UINT8, (1, 2), WEIGHT / 255)
    batch = torch.export.Dim("batch", min=3, max=4)
    torch.export.save(torch.export.export(network(), (x[:3],), dynamic_shapes=[{0: batch}]), "few.pt2")
    for name, size, shape in [
        ("free.onnx", 7, (3, 7, 7)),
        ("last.onnx", None, (3, 6, 10)),
        ("few.pt2", None, (3, 6, 10)),
    ]:
        model = ts.pretrained(Path(name), size=size)
        torch.testing.assert_close(model(x), network()(x))
        assert torch.equal(model.preprocess(Image.new("RGB", (20, 30), "white")), torch.ones(shape))


def test_an_export_whose_weights_changed_is_refused(run, refused):
    beside = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    write_onnx("net.onnx", ["B", 3, 8, 8], **beside)
    assert "FullConformal" in run("fit photos --model net.onnx --probe -o p")
    assert len(run("predict p photos").splitlines()) == 30
    Path("net.data").write_bytes(bytes(Path("net.data").stat().st_size))
    refused("predict p photos", "weights differ")


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("free.onnx", {}, "give size="),
        ("net.onnx", {"size": 9}, "8 x 8 pixels and no other"),
        ("net.onnx", {"checkpoint": "w.pt"}, "holds its own weights"),
        ("net.onnx", {"mean": [0, 0]}, "one for each of 3"),
        ("bad.onnx", {}, "is damaged"),
        ("bad.pt2", {}, "is damaged"),
        ("py:my_net:build", {}, "give size="),
        ("py:my_net:complete", {"size": 8}, "its own .preprocess"),
        ("py:my_net:other", {}, "has no attribute 'other'"),
        ("py:my_net", {}, "must be like py:"),
        ("timm:test_resnet", {"mean": 0.5}, "makers' normalisation"),
    ],
)
def test_mistakes(name, more, message):
    write_onnx("free.onnx", ["B", 3, "H", "W"]), write_onnx("net.onnx", [1, 3, 8, 8])
    Path("bad.onnx").write_text("no model"), Path("bad.pt2").write_text("no model")
    with pytest.raises(ValueError, match=message):
        ts.pretrained(name, **more)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(3)])
def test_an_export_in_training_mode_is_refused(layer):
    torch.export.save(
        torch.export.export(nn.Sequential(layer, network()), (torch.ones(2, 3, 8, 8),)), "a.pt2"
    )
    with pytest.raises(ValueError, match="training mode"):
        ts.pretrained("a.pt2")


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize("kind", [nn.Linear, Squeezed])
def test_one_logit_is_the_log_odds_of_the_second_class(kind):
    model, x = nn.Sequential(kind(4, 1)), torch.randn(41, 4)
    p = model(x).detach().sigmoid().flatten()
    classifier = ts.SetClassifier(
        model, ts.Conformal(ts.scores.LAC(), 0.2), features="0", views=[torch.clone]
    )
    rows = classifier.collect([(x[:40], torch.arange(40) % 2), (x[40:], [1])])
    assert not rows.logits[:, 0].any() and torch.equal(rows.features, x)
    torch.testing.assert_close(classifier.calibrate(rows)(x).probs, torch.stack([1 - p, p], 1))
    one_label = ts.SetClassifier(model, ts.multilabel.Conformal(0.2), outputs="multilabel")
    assert one_label.collect([x]).logits.shape == (41, 1)


def test_one_output_in_arrays_and_files(run):
    z, y = 3 * torch.randn(50), torch.arange(50) % 2
    expected = torch.stack([1 - z.sigmoid(), z.sigmoid()], 1)
    for rows in (ts.Outputs(logits=z), ts.Outputs(logits=z[:, None], labels=y[:, None].float())):
        torch.testing.assert_close(ts.SetClassifier(None, TOP)(rows).probs, expected)
    assert torch.equal(ts.Outputs(probs=z.sigmoid(), labels=y).probs, expected)
    assert ts.Outputs(logits=z[:, None], labels=y[:, None], multilabel=True).logits.shape == (50, 1)
    np.save("z.npy", z), np.save("p.npy", z.sigmoid()[:, None]), np.save("y.npy", y)
    for name in "zp":
        run(f"fit {name}.npy --labels y.npy -o {name}")
    assert (ts.load("z").outputs, ts.load("p").outputs) == ("logits", "probs")
    assert torch.equal(ts.load("z")(z[:, None]).mask, ts.load("p")(z.sigmoid()[:, None]).mask)
    with pytest.raises(ValueError, match="looks like a probability"):
        ts.load("z")(z.sigmoid()[:, None])


def test_one_row_is_not_taken_for_one_logit_of_many():
    for model, x in [
        (None, torch.randn(3)),
        (Squeezed(4, 3), torch.randn(1, 4)),
        (nn.Linear(3, 3), torch.randn(3)),
    ]:
        with pytest.raises(ValueError, match=r"shape \[B, N\]"):
            ts.SetClassifier(model, TOP)(x)


def test_a_checkpoint_with_one_logit(run):
    torch.save(timm.create_model("test_resnet", num_classes=1).state_dict(), "one.pt")
    options = "photos --model timm:test_resnet --checkpoint one.pt --size 16"
    run(f"collect {options} --classes classes.txt -o a.npz")
    assert ts.Outputs.load("a.npz").logits.shape == (30, 2)
    assert "FullConformal" in run(f"fit {options} --probe -o p")

"""Weights as trainers save them, for the architectures of timm, torchvision and Hugging Face."""

import argparse
import collections
import enum
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchsets as ts
from data.test_models import hugging_face
from datafiles import write_folder
from torchsets.data import _checkpoints, _makers
from torchsets.data._makers import Request

pytestmark = pytest.mark.usefixtures("in_tmp")
NAME, TOP = "timm:test_resnet", ts.rewards.TopK(1)
X = torch.linspace(-1, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype="u1"))


@pytest.fixture(scope="module")
def networks():
    """The one that must be taken, and another."""
    return [timm.create_model("test_resnet", num_classes=3).eval() for _ in range(2)]


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


ODD = Settings(
    path=Path("data"),
    stage=Stage.FIT,
    make=functools.partial(torch.optim.SGD, lr=0.1),
    counts=collections.defaultdict(list, a=[np.arange(3)]),
    recent=collections.deque(
        [np.float32(1), {b"a"}, range(3), torch.device("cpu"), torch.eye(2).to_sparse()]
    ),
    planted=Planted(),
)
ODD["itself"] = ODD


def within(**parts):
    return nn.ModuleDict(parts).state_dict()


def prefixed(prefix, network):
    return {prefix + key: x for key, x in network.state_dict().items()}


def trainer(**entries):
    optimizer = {"state": {0: {"exp_avg": torch.ones(2, 2)}}}
    return {"args": argparse.Namespace(lr=0.1), "metric": np.float64(0.7), "optimizer": optimizer, **entries}


def lightning(state, **more):
    return {"state_dict": state, "hyper_parameters": ODD, "callbacks": {"Stop": {"best": ODD}}, **more}


LOSS = nn.CrossEntropyLoss(torch.ones(3))
SAVED = {
    "timm": (lambda a, b: trainer(state_dict=a.state_dict()), None),
    "timm ema": (
        lambda a, b: trainer(state_dict=b.state_dict(), state_dict_ema=a.state_dict()),
        "state_dict_ema",
    ),
    "adversary": (lambda a, b: trainer(model=a.state_dict(), critic=nn.Linear(2, 2).state_dict()), None),
    "no ema": (lambda a, b: trainer(model=a.state_dict(), model_ema=None), None),
    "torchvision": (
        lambda a, b: trainer(model=b.state_dict(), model_ema=AveragedModel(a).state_dict()),
        "model_ema",
    ),
    "lightning": (lambda a, b: lightning(within(model=a, criterion=LOSS)), None),
    "net": (lambda a, b: lightning(within(net=a, ce=LOSS) | {"mean": torch.tensor([0.5] * 3)}), None),
    "backbone": (lambda a, b: lightning(within(backbone=b, ema=a), hyper_parameters=b), "state_dict.ema"),
    "averaging": (lambda a, b: lightning(within(net=a), current_model_state=within(net=b)), "state_dict.net"),
    "averaged": (lambda a, b: AveragedModel(a).state_dict(), "module"),
    "parameters": (lambda a, b: {"net": b.state_dict(), "ema": dict(a.named_parameters())}, "ema"),
    "wrappers": (lambda a, b: {"weights": prefixed("_orig_mod.module.model._orig_mod.", a)}, None),
    "blocks": (
        lambda a, b: {k.replace("layer1.", "layer1._orig_mod."): x for k, x in a.state_dict().items()},
        None,
    ),
    "whole": (lambda a, b: nn.DataParallel(a), None),
}


@pytest.mark.parametrize("kind", SAVED)
def test_checkpoints_as_trainers_save_them(kind, networks):
    content, averaged = SAVED[kind]
    torch.save(content(*networks), "last.pth.tar")
    model = ts.pretrained(NAME, checkpoint="last.pth.tar")
    assert torch.equal(model(X), networks[0](X)) and len(model.classes) == 3 and not Path("ran").exists()
    classifier = ts.SetClassifier(model, TOP)
    ts.save(classifier, "p")
    for text in (classifier.summary.text, ts.load("p").summary.text):
        assert f"averaged ones, under {averaged!r} in last.pth.tar" in text or not averaged
        assert ("averaged" in text) == bool(averaged)


@pytest.mark.parametrize(
    "save",
    [
        functools.partial(torch.save, _use_new_zipfile_serialization=False),
        functools.partial(torch.save, pickle_protocol=5),
        lambda content, path: save_file(content["state_dict"], path),
    ],
    ids=["before 1.6", "protocol 5", "safetensors"],
)
def test_a_file_is_known_by_its_content_and_a_damaged_one_is_called_so(save, networks):
    save(lightning(networks[0].state_dict()), "a.bin")
    assert torch.equal(ts.pretrained(NAME, checkpoint="a.bin")(X), networks[0](X))
    whole = Path("a.bin").read_bytes()
    flipped = whole.replace(networks[0].fc.weight.detach().numpy().tobytes()[:8], b"12345678")
    for content in [b"", whole[:20], whole[:2000], whole[:-9], *[flipped] * whole.startswith(b"PK")]:
        Path("a.bin").write_bytes(content)
        with pytest.raises(ValueError, match="a.bin is damaged"):
            ts.pretrained(NAME, checkpoint="a.bin")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda a, b: {"student": a.state_dict(), "other": b.state_dict()}, "different weights"),
        (lambda a, b: lightning(within(backbone=a, head=nn.Linear(3, 2))), "head.weight beside.*py:"),
        (lambda a, b: within(model=a, head=nn.Linear(3, 2)), "head.weight beside"),
        (lambda a, b: lightning(within(net=a) | {"std": torch.ones(3)}), "std beside"),
        (lambda a, b: a.state_dict() | {"layer1.7.conv1.weight": torch.ones(1)}, "model has no .*layer1.7"),
        (lambda a, b: dict(list(a.state_dict().items())[1:]), "lacks .*conv1"),
        (lambda a, b: {"a": torch.ones(1)}, "does not fit"),
        (lambda a, b: Planted(), "holds no tensors"),
    ],
)
def test_what_is_not_the_models_weights_is_refused(content, message, networks):
    torch.save(content(*networks), "a.ckpt")
    with pytest.raises(ValueError, match=message):
        ts.pretrained(NAME, checkpoint="a.ckpt")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_whole_file_of_another_kind_is_not_called_damaged(refused):
    torch.jit.script(nn.Linear(1, 1)).save("script.pt")
    Path("pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in {
        "script.pt": "is a TorchScript program",
        "pointer.bin": "is only a pointer",
    }.items():
        with pytest.raises(ValueError, match=message):
            ts.pretrained(NAME, checkpoint=name)
    torch.save(trainer(), "last.pth")
    refused("fit last.pth -o p", "last.pth is not a tensor or a dict of tensors: it holds other objects")


def test_averaged_weights_without_names_are_not_passed_over_in_silence(networks):
    torch.save(
        {"model": networks[0].state_dict(), "ema": {"shadow_params": list(networks[1].parameters())}}, "a"
    )
    with pytest.warns(UserWarning, match="plain ones are used"):
        ts.pretrained(NAME, checkpoint="a")


@pytest.mark.filterwarnings("ignore:.*meta")
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("googlenet", {"init_weights": False}),
        ("googlenet", {"init_weights": False, "aux_logits": False}),
        ("inception_v3", {"init_weights": False}),
        ("squeezenet1_1", {}),
        ("mnasnet0_5", {}),
        ("timm:deit_tiny_distilled_patch16_224", {}),
        ("timm:levit_128s", {}),
        ("timm:dla34", {}),
    ],
)
def test_every_head_takes_another_number_of_classes(name, more, monkeypatch):
    maker, build = (
        (_makers.of_timm, timm.create_model)
        if ":" in name
        else (_makers.of_torchvision, torchvision.models.get_model)
    )
    name = name.removeprefix("timm:")
    with torch.device("meta"):
        state = build(name, num_classes=7, **more).state_dict()
        monkeypatch.setattr(_checkpoints, "_read", lambda _: {"": state})
        made = maker(name, Request(checkpoint=_checkpoints.Checkpoint("a", True)))
    assert len(made.classes) == 7
    assert {k: x.shape for k, x in made.network.state_dict().items()} == {
        k: x.shape for k, x in state.items()
    }


def dinov2(kind=transformers.Dinov2ForImageClassification, **more):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.Dinov2Config(image_size=32, patch_size=16, **sizes, **more))


def publish(network, **settings):
    network.save_pretrained("base")
    transformers.ViTImageProcessor(**{"size": 32} | settings).save_pretrained("base")


@pytest.mark.parametrize("build", [hugging_face, dinov2])
def test_weights_from_save_pretrained(build):
    publish(build())
    tuned = build(id2label=dict(enumerate("abc"))).eval()
    tuned.save_pretrained("tuned"), tuned.base_model.save_pretrained("bare")
    torch.save(lightning(within(model=tuned)), "a.ckpt")
    for path, first in {"tuned/model.safetensors": "a", "tuned": "a", "a.ckpt": "LABEL_0"}.items():
        model = ts.pretrained("hf:base", checkpoint=path)
        assert torch.equal(model(X).logits, tuned(X).logits)
        assert len(model.classes) == 3 and model.classes[0] == first
    bare = ts.pretrained("hf:base", checkpoint="bare")
    assert bare.classes == [] and torch.equal(bare.base_model(X)[0], tuned.base_model(X)[0])
    torch.save(tuned.state_dict() | {"extra.weight": torch.ones(1)}, "a.ckpt")
    with pytest.raises(ValueError, match="does not fit"):
        ts.pretrained("hf:base", checkpoint="a.ckpt")


@pytest.mark.parametrize(
    ("kind", "own", "resized"),
    [
        ("ViT", {"size": 32, "do_normalize": False, "resample": 0}, {"size": 48}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.5}, {"size": {"shortest_edge": 48}}),
        (
            "Bit",
            {"size": {"shortest_edge": 40}, "crop_size": 32},
            {"size": {"shortest_edge": 60}, "crop_size": 48},
        ),
    ],
)
def test_size_changes_only_the_size_of_a_processor(kind, own, resized):
    kind, network = getattr(transformers, f"{kind}ImageProcessor"), hugging_face().eval()
    network.save_pretrained("base"), kind(**own).save_pretrained("base")
    model = ts.pretrained("hf:base", size=48)
    x = kind(**own | resized)(PHOTO, return_tensors="pt").pixel_values
    assert torch.equal(model.preprocess(PHOTO), x[0])
    assert torch.equal(model(x).logits, network(x, interpolate_pos_encoding=True).logits)
    ts.save(ts.SetClassifier(model, TOP), "p")
    assert torch.equal(ts.load("p").model.preprocess(PHOTO), x[0])


def test_timm_interpolates_position_embeddings():
    network = timm.create_model("test_vit", num_classes=3).eval()
    torch.save(network.state_dict(), "a.pt")
    Path("vit").mkdir()
    timm.models._hub.save_for_hf(network, "vit", safe_serialization=True)
    network.set_input_size((32, 32))
    for model in (
        ts.pretrained("timm:test_vit", checkpoint="a.pt", size=32),
        ts.pretrained("timm:vit", size=32),
    ):
        torch.testing.assert_close(model(X), network(X))
    torch.save(network.state_dict(), "a.pt")
    with pytest.raises(ValueError, match="trained at another size"):
        ts.pretrained("timm:test_vit", checkpoint="a.pt")


def test_torchvision_interpolates_position_embeddings(monkeypatch):
    def small(*_, weights=None, image_size=224, **more):
        return torchvision.models.VisionTransformer(image_size, 16, 1, 1, 8, 8, **more)

    state = small().state_dict()
    torch.save(state, "a.pt")
    monkeypatch.setattr(torchvision.models, "get_model", small)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    expected = torchvision.models.vision_transformer.interpolate_embeddings(32, 16, state.copy())
    for checkpoint in (None, "a.pt"):
        model = ts.pretrained("torchvision:vit_b_16", checkpoint=checkpoint, size=32)
        assert torch.equal(model.encoder.pos_embedding, expected["encoder.pos_embedding"])
        assert model(model.preprocess(PHOTO)[None]).shape == (1, 1000)
    with pytest.raises(ValueError, match="multiple of 16"):
        ts.pretrained("torchvision:vit_b_16", size=40)


@pytest.mark.parametrize("name", ["vit_base_patch32_clip_224.openai", "vit_base_patch16_siglip_224"])
def test_an_image_tower_needs_a_probe(name, monkeypatch, run, refused):
    create = functools.partial(timm.create_model, depth=1, embed_dim=24)
    monkeypatch.setattr(timm, "create_model", create)
    torch.save(create(name, img_size=32).state_dict(), "a.pt")
    write_folder(Path("photos"), ["dark", "light"], 40)
    Path("classes.txt").write_text("dark\nlight")
    options = f"photos --model timm:{name} --checkpoint a.pt --size 32 --workers 0"
    for command in (
        f"fit {options} -o p",
        f"fit {options} --classes classes.txt -o p",
        f"collect {options} -o a.npz",
    ):
        refused(command, "--probe")
    with pytest.raises(ValueError, match="embedding.*--probe"):
        ts.SetClassifier(ts.pretrained(f"timm:{name}", size=32, untrained=True), TOP)(X)
    assert ts.pretrained(f"timm:{name.partition('.')[0]}", checkpoint="a.pt", size=32).classes == []
    assert "40 rows of 24 numbers" in run(f"fit {options} --probe -o p")
    assert ts.load("p")(X).classes == ("dark", "light")

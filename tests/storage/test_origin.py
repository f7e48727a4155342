"""What a predictor records of its model: relative paths, the revision, and what its preprocessing does."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torchvision.transforms import v2

import torchsets as ts
from data.test_models import hugging_face
from torchsets.data._origin import Origin, origin_of

pytestmark = pytest.mark.usefixtures("in_tmp")
STORED = Path(__file__).parents[1] / "stored"
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
BICUBIC = v2.InterpolationMode.BICUBIC


def calibrated(model):
    classifier = ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.2), progress=False)
    x = torch.randn(20, 3, 32, 32)
    return classifier.calibrate([(x, classifier.collect([x]).logits.argmax(1))])


def recorded(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["description"])["model"]


def save_vit(folder):
    hugging_face().save_pretrained(folder)
    transformers.ViTImageProcessor(size=32).save_pretrained(folder)


def local_model(kind):
    """One that lies in project/models."""
    folder = Path("project/models")
    folder.mkdir(parents=True)
    if kind == "hf":
        save_vit(folder)
        return ts.pretrained(f"hf:{folder}")
    network = timm.create_model("test_resnet")
    if kind == "checkpoint":
        save_file(network.state_dict(), folder / "w.safetensors")
        return ts.pretrained("timm:test_resnet", checkpoint=folder / "w.safetensors")
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return ts.pretrained(f"timm:local-dir:{folder.resolve()}" if kind == "local-dir" else f"timm:{folder}")


@pytest.mark.parametrize("kind", ["checkpoint", "hf", "timm", "local-dir"])
def test_a_predictor_moves_with_its_model_and_holds_no_absolute_path(kind, tmp_path, monkeypatch):
    classifier, x = calibrated(local_model(kind)), torch.randn(4, 3, 32, 32)
    Path("project/out").mkdir()
    ts.save(classifier, "project/out/p")
    assert "../models" in str(recorded("project/out/p"))
    shutil.move("project", "moved")
    monkeypatch.chdir("moved/models")
    ts.save(ts.load("../out/p", stored_outputs=True), "../q")  # Its paths now start from another folder.
    for path in (Path("../out/p"), Path("../q")):
        assert tmp_path.name.encode() not in path.read_bytes() and b"project/" not in path.read_bytes()
    monkeypatch.chdir(tmp_path)
    assert torch.equal(ts.load("moved/out/p")(x).probs, classifier(x).probs)
    origin = Origin.from_json(recorded("moved/q")).read_from("moved/q")
    assert str(tmp_path / "moved/models") in (origin.checkpoint or origin.name)


def test_an_older_predictor_has_an_absolute_path_and_only_the_settings(monkeypatch, tmp_path):
    classifier, x = calibrated(local_model("hf")), torch.randn(4, 3, 32, 32)
    with monkeypatch.context() as earlier:
        earlier.setattr(Origin, "stored_in", lambda self, _: replace(self, test_image=None))
        ts.save(classifier, "project/p")
    shutil.move("project/p", "p")
    assert recorded("p")["name"] == f"hf:{tmp_path / 'project/models'}"
    assert torch.equal(ts.load("p")(x).probs, classifier(x).probs)
    transformers.ViTImageProcessor(size=32, image_mean=[0, 0, 0]).save_pretrained("project/models")
    with pytest.raises(ValueError, match="was calibrated with the preprocessing"):
        ts.load("p")


def test_a_setting_that_is_not_recorded_changes():
    ts.save(calibrated(local_model("hf")), "p")
    transformers.ViTImageProcessor(size=32, do_normalize=False).save_pretrained("project/models")
    changed = ts.pretrained("hf:project/models")
    assert changed.preprocess.origin.preprocessing == recorded("p")["preprocessing"]
    for model in (None, changed):
        with pytest.raises(ValueError, match="preprocessing makes another input.*check_weights=False"):
            ts.load("p", model)
    assert ts.load("p", changed, check_weights=False).model is changed


def transform(size=32, resize=36, interpolation=BICUBIC, mean=0.45, first=(), last=()):
    resized = v2.Resize(resize, interpolation), v2.CenterCrop(size)
    return v2.Compose([*first, *resized, *FLOATS, v2.Normalize([mean] * 3, [0.25] * 3), *last])


def own_model(preprocess):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
    model.load_state_dict({"2.weight": torch.eye(3), "2.bias": torch.zeros(3)})
    vars(model)["preprocess"] = preprocess  # As a submodule it would be one more layer.
    return model


@pytest.mark.parametrize("sizes", [{}, {"size": 224, "resize": 256}])
@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ({"first": FLOATS[:1]}, False),
        ({"first": FLOATS}, False),
        ({"last": [torch.Tensor.half]}, False),
        ({"last": [lambda x: {"pixel_values": x.numpy()[None]}]}, False),
        ({"interpolation": v2.InterpolationMode.BILINEAR}, True),
        ({"resize": 258}, True),
        ({"size": 30}, True),
        ({"mean": 0.46}, True),
        ({"last": [lambda x: x.flip(0)]}, True),
        ({"last": [lambda x: x.flip(2)]}, True),
        ({"first": [v2.Grayscale(3)]}, True),
        ({"first": [v2.RandomHorizontalFlip()]}, True),
    ],
)
def test_the_test_image_shows_a_setting_but_not_rounding(sizes, change, differs):
    one, other = (origin_of(own_model(transform(**x)), "weights", None) for x in (sizes, sizes | change))
    assert one.differs_from(other) == other.differs_from(one) == differs


def test_a_stored_predictor_knows_its_preprocessing():
    path = STORED / "preprocess_v1.safetensors"
    assert ts.load(path, own_model(transform())).summary.rows == {"rule": 20}
    with pytest.raises(ValueError, match="preprocessing makes another input"):
        ts.load(path, own_model(transform(mean=0.5)))
    with pytest.raises(ValueError, match=r"pass it as ts.load\(path, model\)"):
        ts.load(path)
    for unknown in (None, str.lower):
        assert ts.load(path, own_model(unknown)).summary.rows == {"rule": 20}


def test_a_random_preprocessing_loads_and_leaves_the_generators_alone():
    own = np.random.default_rng(0)

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    for draw in (random.random, np.random.rand, lambda: torch.rand(()), own.random):
        model = own_model(transform(last=[lambda x, draw=draw: x + draw()]))
        classifier, before = calibrated(model), states()
        ts.save(classifier, "p")
        assert ts.load("p", model).model is model and recorded("p")["test_image"] == []
        assert states() == before


def test_a_model_that_changed_since_the_calibration_is_not_saved():
    classifier = calibrated(own_model(transform()))
    classifier.model.preprocess = transform(mean=0.5)
    with pytest.raises(ts.NotCalibratedError, match="preprocessing.*calibrate"):
        ts.save(classifier, "p")
    classifier.model.preprocess = transform()
    classifier.model[2].bias.data += 1
    with pytest.raises(ts.NotCalibratedError, match="weights.*calibrate"):
        ts.save(classifier, "p")
    assert not Path("p").exists()


def test_a_default_tag_that_moved_is_not_followed(monkeypatch):
    save_file(torchvision.models.mobilenet_v2(num_classes=2).state_dict(), "v.safetensors")
    save_file(timm.create_model("test_vit").state_dict(), "t.safetensors")
    for name, path in {"torchvision:mobilenet_v2": "v", "timm:test_vit": "t"}.items():
        ts.save(
            ts.SetClassifier(ts.pretrained(name, checkpoint=f"{path}.safetensors"), ts.rewards.TopK(1)), path
        )
    assert [recorded(path)["revision"] for path in "vt"] == ["IMAGENET1K_V2", "r160_in1k"]
    weights = torchvision.models.MobileNet_V2_Weights
    monkeypatch.setitem(weights._member_map_, "DEFAULT", weights.IMAGENET1K_V1)
    known = timm.models._registry._model_pretrained_cfgs
    monkeypatch.setitem(known, "test_vit", replace(known["test_vit"], tag="newer", crop_pct=0.5))
    assert ts.load("v").model.preprocess.transform.resize_size == [232]
    assert ts.load("t").model.pretrained_cfg["crop_pct"] == 0.95


@pytest.mark.parametrize("name", ["hf:owner/net", "timm:hf-hub:owner/net"])
def test_a_hub_branch_that_moved_is_not_followed(name, monkeypatch, tmp_path):
    """The hub is a cache on disk, and the client is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "transformers.utils.hub.TRANSFORMERS_CACHE", str(tmp_path), raising=False
    )  # Before 5.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, (first, second, third) = Path("models--owner--net"), (40 * x for x in "abc")
    (repository / "refs").mkdir(parents=True)
    for folder in (repository / "snapshots" / commit for commit in (first, second)):
        if name.startswith("hf"):
            save_vit(folder)
        else:
            folder.mkdir(parents=True)
            timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    (repository / "refs/main").write_text(first)
    ts.save(calibrated(ts.pretrained(name)), "p")
    (repository / "refs/main").write_text(second)
    assert ts.load("p").model.preprocess.origin.revision == recorded("p")["revision"] == first
    shutil.move(repository / "snapshots" / first, repository / "snapshots" / third)
    with pytest.raises(ValueError, match="weights differ"):
        ts.load("p")
    (repository / "refs/main").write_text(third)
    assert ts.load("p").model.preprocess.origin.revision == third

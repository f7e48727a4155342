"""Pretrained models, and folders of images as people keep them."""

import json
import multiprocessing
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

import datafiles
import torchsets as ts
from data.test_models import hugging_face
from torchsets.data import _images

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.fixture(scope="module")
def model():
    return ts.pretrained("timm:test_resnet", size=16, untrained=True)


def photo():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype="u1"))


def put(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        photo().save(path, "JPEG" if path.suffix.lower() == ".jpg" else "PNG")


def labels(loader):
    return torch.cat([y for _, y in loader]).tolist()


def test_each_maker_gives_its_own_preprocessing_and_names():
    vision = ts.pretrained("torchvision:resnet18.imagenet1k_v1", untrained=True)
    assert torch.equal(
        vision.preprocess(photo()), torchvision.models.ResNet18_Weights.DEFAULT.transforms()(photo())
    )
    own = ts.pretrained("timm:test_resnet", untrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(own))
    assert torch.equal(own.preprocess(photo()), transform(photo())) and not own.training
    assert (vision.classes[0], own.classes[0]) == ("tench", "tench, Tinca tinca")
    saved, processor = (
        hugging_face(id2label=dict(enumerate("abc"))).eval(),
        transformers.ViTImageProcessor(size=32),
    )
    saved.save_pretrained("vit"), processor.save_pretrained("vit")
    again, x = ts.pretrained("hf:vit"), processor(photo(), return_tensors="pt").pixel_values
    assert torch.equal(
        again(again.preprocess(photo())[None]).logits, saved(x).logits
    ) and again.classes == list("abc")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50"])
def test_real_weights_know_a_flower(name):
    from sklearn.datasets import load_sample_image

    try:
        model = ts.pretrained(name)
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error!s:.80}")
    top = ts.SetClassifier(model, ts.rewards.TopK(5))(
        model.preprocess(Image.fromarray(load_sample_image("flower.jpg")))[None]
    )
    assert "daisy" in top.names()[0]


def test_a_checkpoint_with_other_classes():
    tuned = torchvision.models.resnet18(num_classes=3).eval()
    torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(tuned).state_dict()}, "a.ckpt")
    state, x = torch.get_rng_state(), torch.ones(1, 3, 32, 32)
    model = ts.pretrained("torchvision:resnet18", checkpoint="a.ckpt")
    assert (
        torch.equal(model(x), tuned(x))
        and len(model.classes) == 3
        and torch.equal(state, torch.get_rng_state())
    )
    with pytest.raises(ValueError, match="a.ckpt does not fit"):
        ts.pretrained("timm:test_resnet", checkpoint="a.ckpt")


@pytest.mark.parametrize(
    "name", ["resnet18", "os:system", "timm:resnet-18", "torchvision:raft_small", "torchvision:resnet18.V9"]
)
def test_bad_names(name):
    with pytest.raises(ValueError, match="name must be like|is not a t|has no weights"):
        ts.pretrained(name)


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_name_runs_code():
    torch.save({"weight": Planted()}, "a.pt")
    with pytest.raises(ValueError, match="a.pt"):
        ts.pretrained("timm:test_resnet", checkpoint="a.pt")
    transformers.ViTImageProcessor().save_pretrained("repo")
    Path("repo/own.py").write_text("import os; os.mkdir('ran')")
    remote = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.A", "AutoModelForImageClassification": "own.B"},
    }
    for config in (remote, {"model_type": "vit", "_attn_implementation_internal": "some/kernel"}):
        Path("repo/config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match="custom code|could run code"):
            ts.pretrained("hf:repo")
    assert not Path("ran").exists()


def configured(folder, network, **settings):
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size=32).save_pretrained(folder)
    config = json.loads(Path(folder, "config.json").read_text())
    for key, x in settings.items():
        config[key] = config[key] | x if key.endswith("_config") and key in config else x
    Path(folder, "config.json").write_text(json.dumps(config))


def clip():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    vision = sizes | {"image_size": 32, "patch_size": 16}
    return transformers.CLIPForImageClassification(
        transformers.CLIPConfig(text_config=sizes, vision_config=vision)
    )


FLASH = "flash_attention_2"


@pytest.mark.parametrize(
    ("build", "settings", "expected"),
    [
        (hugging_face, {"attn_implementation": FLASH}, "sdpa"),
        (hugging_face, {"_attn_implementation": FLASH, "experts_implementation": "deepgemm"}, "sdpa"),
        pytest.param(
            *(hugging_face, {"attn_implementation": "eager", "quantization_config": None}, "eager"),
            marks=pytest.mark.skipif(transformers.__version__ < "5", reason="it cannot read such a config"),
        ),
        (clip, {"attn_implementation": {"vision_config": FLASH}}, "sdpa"),
        (clip, {"vision_config": {"attn_implementation": FLASH}}, "sdpa"),
    ],
)
def test_no_config_chooses_the_attention(build, settings, expected):
    saved, x = build().eval(), torch.randn(2, 3, 32, 32)
    configured("repo", saved, **settings)
    trained, untrained = ts.pretrained("hf:repo"), ts.pretrained("hf:repo", untrained=True)
    parts = [*trained.modules(), *untrained.modules()]
    assert {part.config._attn_implementation for part in parts if hasattr(part, "config")} == {expected}
    assert not getattr(trained, "use_kernels", False)
    torch.testing.assert_close(trained(x).logits, saved(x).logits)


@pytest.mark.parametrize("setting", [{"quantization_config": {"bits": 4}}, {"attn_implementation": "a/b"}])
def test_a_nested_quantiser_or_kernel_is_refused(setting):
    configured("repo", clip(), text_config=setting)
    with pytest.raises(ValueError, match=f"sets {next(iter(setting))}, which could run code"):
        ts.pretrained("hf:repo")


@pytest.mark.parametrize("name", ["timm:test_resnet", "torchvision:squeezenet1_1"])
def test_folders_get_the_models_labels(name):
    model = ts.pretrained(name, size=16, untrained=True)
    expected = {"7": 7, "Tiger": 292, "bee": 309, "king_of_beasts": 291, "n04389033": 847, "sea lion": 150}
    put(*(f"a/{folder}/1.jpg" for folder in expected))
    assert labels(ts.image_folder("a", model)) == list(expected.values())
    put("a/crane/1.jpg", "a/unicorn/1.jpg")
    with pytest.raises(
        ValueError, match=r"'crane' fits the classes 134 .* and 517 .*'unicorn' fits no.*--probe.*--map"
    ):
        ts.image_folder("a", model)
    assert labels(ts.image_folder("a", model, labels={"crane": "n02012849", "unicorn": 339}))[3::4] == [
        134,
        339,
    ]


def test_what_else_lies_in_a_folder(model):
    put(
        "a/bee/1.JPG",
        "a/bee/2024/2.png",
        "a/bee/._1.jpg",
        "a/.cache/1.jpg",
        "a/__MACOSX/bee/1.jpg",
        "b/1.jpg",
    )
    Path("a/empty").mkdir()
    Path("a/bee/up").symlink_to("..")
    for name in ("a/.DS_Store", "a/bee/Thumbs.db", "a/notes.txt"):
        Path(name).write_text("x")
    rows = ts.SetClassifier(model, ts.rewards.TopK(1)).collect(ts.image_folder("a", model))
    assert rows.labels.tolist() == [309, 309] and list(map(Path, rows.paths)) == [
        Path("a/bee/1.JPG"),
        Path("a/bee/2024/2.png"),
    ]
    assert ts.SetClassifier(model, ts.rewards.TopK(1)).collect(ts.image_folder("b", model)).labels is None
    put("c/bee/1.jpg", "c/1.jpg", "d/train/1.jpg", "d/test/1.jpg")
    for folder, message in {
        "c": "beside the class folders",
        "d": "are splits",
        "a/empty": "no images",
    }.items():
        with pytest.raises(ValueError, match=message):
            ts.image_folder(folder, model)


def test_images_are_read_as_a_viewer_shows_them(model):
    grey = Image.linear_gradient("L").resize((32, 48))
    turned, exif = grey.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    shadow = Image.merge("LA", [Image.new("L", grey.size), grey.point(lambda x: 255 - x)])
    Path("a").mkdir()
    (
        grey.save("a/grey.png"),
        grey.convert("CMYK").save("a/cmyk.jpg", quality=100),
        grey.convert("P").save("a/p.gif"),
    )
    shadow.save("a/alpha.png"), shadow.convert("RGBA").save("a/alpha.webp", lossless=True)
    turned.save("a/turned.jpg", exif=exif, quality=100), turned.save("a/turned.tif", exif=exif)
    deep = Image.fromarray(np.asarray(grey).astype("u2") * 257)
    deep.save("a/deep.png"), deep.save("a/deep.tif"), grey.save("a/misnamed.jpg", "PNG")
    [(x,)] = ts.image_folder("a", model)
    torch.testing.assert_close(
        x, model.preprocess(grey.convert("RGB")).expand(10, -1, -1, -1), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_image_is_named_or_skipped(model, workers):
    put(*(f"a/bee/{k}.jpg" for k in range(6)), "a/tank/6.png")
    whole, more = Path("a/bee/0.jpg").read_bytes(), {"batch_size": 2, "workers": workers}
    Path("a/bee/1.jpg").write_bytes(whole + b"from the camera")
    Path("a/bee/2.jpg").write_bytes(b"no image" + whole[-2:])
    with pytest.raises(ValueError, match=r"^\S*2.jpg cannot be read.*--skip-bad"):
        list(ts.image_folder("a", model, **more))
    Path("a/bee/3.jpg").write_bytes(whole[:900])
    with pytest.raises(ValueError, match="3.jpg cannot be read"):
        ts.image_folder("a", model, **more)
    with pytest.warns(UserWarning, match="skipped 2 of 7 images"):
        rows = ts.SetClassifier(model, ts.rewards.TopK(1)).collect(
            ts.image_folder("a", model, skip_bad=True, **more)
        )
    assert [Path(path).stem for path in rows.paths] == list("01456") and rows.labels.tolist() == [309] * 4 + [
        847
    ]


@pytest.mark.parametrize("name", ["2.HEIC", "2.jxl", "2.dng", "2.rw2"])
def test_a_photo_that_cannot_be_read_is_refused_or_skipped(model, name):
    put("a/bee/1.jpg")
    photo().save(f"a/bee/{name}", "TIFF")  # As the thumbnail of a raw photo.
    if Path(name).suffix.lower() in Image.registered_extensions():
        Path("a/bee", name).write_bytes(b"damaged")
    for source in ("a", f"a/bee/{name}"):
        with pytest.raises(ValueError, match=f"{name} cannot be read.*--skip-bad"):
            ts.image_folder(source, model)
    with pytest.warns(UserWarning, match=f"skipped 1 of 2 images.*{name}"):
        assert labels(ts.image_folder("a", model, skip_bad=True)) == [309]


PLUGIN = """
from PIL import Image, PngImagePlugin

def opened(file, name):
    file.seek(4)
    return PngImagePlugin.PngImageFile(file, name)

Image.register_open("JXL", opened, lambda start: start.startswith(b"JXL!"))
Image.register_extension("JXL", ".jxl")
"""


def test_an_installed_plugin_is_used_without_being_imported(model, monkeypatch):
    put("a/0.png")
    photo().save("a/1.jp2"), photo().save("a/2.tga")
    for name in ("3.jxl", "misnamed.jpg"):
        Path("a", name).write_bytes(b"JXL!" + Path("a/0.png").read_bytes())
    Path("pillow_jxl.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "pillow_jxl", None)  # So that it is put back afterwards.
    del sys.modules["pillow_jxl"]
    for table in ("ID", "OPEN", "EXTENSION"):
        monkeypatch.setattr(Image, table, getattr(Image, table).copy())
    monkeypatch.setattr(_images, "_register_plugins", _images._register_plugins.__wrapped__)
    [(x,)] = ts.image_folder("a", model)
    assert torch.equal(x, model.preprocess(photo()).expand(5, -1, -1, -1))


@pytest.mark.parametrize("size", [(1, 40000), (202, 2)])
def test_a_sliver_is_refused_and_a_panorama_is_not(model, size):
    Path("a").mkdir()
    Image.new("RGB", (200, 2)).save("a/panorama.jpg"), Image.new("RGB", size).save("a/sliver.png")
    with pytest.raises(ValueError, match=f"sliver.png .*{size[0]} x {size[1]} .* 100 to 1.*--skip-bad"):
        ts.image_folder("a", model)
    with pytest.warns(UserWarning, match="skipped 1 of 2 images"):
        assert [batch.paths for batch in ts.image_folder("a", model, skip_bad=True)] == [
            [str(Path("a/panorama.jpg"))]
        ]
    with pytest.raises(ValueError, match="100 to 1"):
        model.preprocess(Image.new("RGB", size))


def test_a_probe_learns_and_its_rows_set_no_threshold(model):
    datafiles.write_folder(Path("a"), ["dark", "grey", "light"], 150)
    loader, before = ts.image_folder("a", model, labels="folders", workers=0), model.fc
    probed, rows = ts.probe(model, loader, penalties=[0.01], progress=False)
    assert model.fc is before and probed.classes == ["dark", "grey", "light"]
    assert (rows.logits.argmax(1) == rows.labels).float().mean() > 0.9
    classifier = ts.SetClassifier(probed, ts.Conformal(ts.scores.LAC(), 0.1), progress=False)
    threshold = classifier.fit(rows).rule.threshold
    ts.save(classifier, "p")
    again = ts.load("p", model).calibrate(ts.image_folder("a", probed, batch_size=7, workers=0))
    assert again.summary.rows == {"probe": 105, "rule": 45}
    torch.testing.assert_close(again.rule.threshold, threshold)
    with pytest.raises(ValueError, match="that the probe was trained on"):
        again.calibrate(rows[:120])


def test_a_probe_needs_the_last_layer_and_is_blind_to_scale():
    x, y = torch.randn(200, 3), torch.randint(2, (200,))
    network = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.Linear(3, 9))
    for layer, message in {"0": "not those of its layer", "1": r"the last are \['0', '2'\]"}.items():
        with pytest.raises(ValueError, match=message):
            ts.probe(network, [(x, y)], layer=layer)
    one, other = (
        ts.probe(network[2:], [(z, y)], layer="2", fraction=1, penalties=[0.01])[1].logits
        for z in (x, 50 + 9 * x)
    )
    torch.testing.assert_close(one.softmax(1), other.softmax(1), atol=1e-3, rtol=0)


def test_workers_need_no_process_and_so_no_main_guard(model, monkeypatch):
    put(*(f"a/bee/{k}.png" for k in range(9)))
    Image.new("RGB", (9, 9)).save("a/bee/4.png")
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", None)
    threads = threading.active_count()
    alone, helped = (
        torch.cat([x for x, _ in ts.image_folder("a", model, batch_size=2, workers=k)]) for k in (0, 1)
    )
    next(iter(ts.image_folder("a", model, batch_size=1, workers=1)))
    assert torch.equal(alone, helped) and threading.active_count() == threads

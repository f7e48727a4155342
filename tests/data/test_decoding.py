"""Large JPEGs at a reduced scale: what is decoded, what is recorded, and what must not be mixed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import torchsets as ts
from storage.test_named_models import STORED, write_checkpoint

pytestmark = pytest.mark.usefixtures("photos")


def write_photos():
    write_checkpoint(lambda: timm.create_model("test_resnet", num_classes=3))
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[274] = 6  # The camera was turned.
    for row in range(12):
        blots = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
        for folder, size in (("large", (270, 203)), ("small", (120, 90))):
            Path(f"{folder}/LABEL_{row % 3}").mkdir(parents=True, exist_ok=True)
            blots.resize(size, Image.Resampling.NEAREST).save(
                f"{folder}/LABEL_{row % 3}/{row}.jpg", exif=exif
            )


@pytest.fixture
def photos(in_tmp):
    write_photos()


def network(**more):
    return ts.pretrained("timm:test_resnet", checkpoint="last.pth", size=32, **more)


def classifier(model):
    return ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.2), trust=["labels"], progress=False)


def collected(folder, **more):
    model = network(**more)
    return classifier(model).collect(ts.image_folder(folder, model))


def first_input(model):
    return next(iter(ts.image_folder("large", model)))[0][0]


def by_hand(model, scale):
    with Image.open("large/LABEL_0/0.jpg") as image:
        image.draft(None, (image.width // scale, image.height // scale))
        return model.preprocess.transform(ImageOps.exif_transpose(image))


def test_a_loader_and_preprocess_decode_alike_and_leave_the_callers_image_whole():
    model = network()
    assert torch.equal(first_input(model), by_hand(model, 4))
    assert not torch.equal(by_hand(model, 4), by_hand(model, 1))
    assert torch.equal(ts.image_folder("large", model).dataset[0][0], by_hand(model, 4))
    with Image.open("large/LABEL_0/0.jpg") as image:
        assert torch.equal(model.preprocess(image), by_hand(model, 4))
        assert np.asarray(image).shape == (203, 270, 3)
    assert torch.equal(first_input(network(whole_jpegs=True)), by_hand(model, 1))


def own_network():
    model = network()
    model.preprocess = model.preprocess.transform
    return model


def test_a_preprocess_of_the_users_gets_the_whole_photo():
    for model in (own_network(), ts.pretrained(f"py:{__name__}:own_network")):
        assert torch.equal(first_input(model), by_hand(network(), 1))


def test_rows_of_the_two_ways_are_not_mixed_unless_they_are_equal():
    reduced, whole, small = collected("large"), collected("large", whole_jpegs=True), collected("small")
    model = network()
    by_torchvision = classifier(model).collect(DataLoader(ImageFolder("large", model.preprocess), 12))
    for own, other in ((reduced, whole), (reduced, by_torchvision), (whole, reduced)):
        with pytest.raises(ValueError, match="large JPEGs were decoded"):
            classifier(None).calibrate(own)(other)
    assert torch.equal(small.logits, collected("small", whole_jpegs=True).logits)
    assert (
        len(classifier(None).calibrate(whole)(small)) == len(classifier(None).calibrate(small)(whole)) == 12
    )


def test_a_model_and_its_loaders_follow_the_calibration():
    model, whole = network(), collected("large", whole_jpegs=True)
    loader = ts.image_folder("large", model)
    first = classifier(model).calibrate(loader)
    assert len(first(x := torch.zeros(1, 3, 32, 32))) == 1 and "reduced scale" in first.summary.text
    second = classifier(model).calibrate(whole)
    assert torch.equal(second.collect(loader).logits, whole.logits)
    with pytest.raises(ts.NotCalibratedError, match="preprocessing changed"):
        first(x)
    classifier(other := network()).load_state_dict(second.state_dict())
    assert torch.equal(first_input(other), by_hand(other, 1))


def test_stored_predictors_and_outputs_keep_their_way():
    for name, scale in (("plain_weights", 1), ("reduced", 4)):
        shutil.copy(STORED / f"{name}_v1.safetensors", "p")
        size = ts.load("p").model.preprocess.origin.size
        for whole in (False, True):
            given = ts.pretrained("timm:test_resnet", checkpoint="last.pth", size=size, whole_jpegs=whole)
            ts.save(ts.load("p", given), "q")
            model = ts.load("q").model
            assert torch.equal(first_input(model), by_hand(model, scale))
            assert model.preprocess.origin.reduced_to == (None if scale == 1 else 48)
    rows = ts.Outputs.load(STORED / "reduced_v1.npz")
    with pytest.raises(ValueError, match=r"whole_jpegs=True \(--whole-jpegs\)"):
        classifier(None).calibrate(collected("large", whole_jpegs=True))(rows)


def test_the_command_line_collects_either_way(run, refused):
    model = "--model timm:test_resnet --checkpoint last.pth --size 32"
    run(f"collect large {model} --whole-jpegs -o whole.npz")
    run(f"collect large {model} -o reduced.npz")
    run("fit whole.npz --alpha 0.2 --trust labels -o p")
    assert run("predict p large") == run("predict p whole.npz")
    refused("predict p reduced.npz", "--whole-jpegs")

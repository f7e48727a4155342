"""A stored predictor gets its model as it had it."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image

import torchsets as ts
from data.test_models import hugging_face

pytestmark = pytest.mark.usefixtures("in_tmp")
STORED = Path(__file__).parents[1] / "stored"
PHOTO = Image.radial_gradient("L").convert("RGB").resize((60, 40))


def filled(network, step):
    """With weights that no random generator decides."""
    for x in network.parameters():
        x.data = (torch.arange(x.numel()) * step % 17 - 7).view_as(x) / 64
    return network.eval()


def linear():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3))


def write_checkpoint(build):
    plain, averaged = filled(build(), 3), filled(build(), 5)
    torch.save({"state_dict": plain.state_dict(), "state_dict_ema": averaged.state_dict()}, "last.pth")
    return plain, averaged


def test_a_predictor_of_the_plain_weights_keeps_them():
    plain, _ = write_checkpoint(lambda: timm.create_model("test_resnet", num_classes=3))
    shutil.copy(STORED / "plain_weights_v1.safetensors", "p")
    x = torch.randn(2, 3, 32, 32)
    for model in (None, ts.pretrained("timm:test_resnet", checkpoint="last.pth")):
        ts.save(ts.load("p", model), "q")
        classifier = ts.load("q")
        assert torch.equal(classifier.model(x), plain(x)) and "averaged" not in classifier.summary.text


def write_vit():
    filled(hugging_face(), 3).save_pretrained("vit")
    transformers.ViTImageProcessor(size=32).save_pretrained("vit")


def test_a_predictor_whose_size_replaced_the_processor_keeps_its_crop():
    write_vit()
    shutil.copy(STORED / "cropped_v1.safetensors", "p")
    today = ts.pretrained("hf:vit", size=32)
    expected = ts.pretrained("timm:test_vit", size=32, untrained=True).preprocess(PHOTO)
    assert not torch.equal(today.preprocess(PHOTO), expected)
    for model in (None, today):
        assert torch.equal(ts.load("p", model).model.preprocess(PHOTO), expected)


def test_a_predictor_of_an_own_model_keeps_its_averaged_weights_and_normalisation(run):
    write_checkpoint(linear)
    shutil.copy(STORED / "own_model_v1.safetensors", "p")
    PHOTO.save("one.png")
    assert '"classes": [' in run(f"predict p one.png --model py:{__name__}:linear")
    text = ts.load("p", stored_outputs=True).summary.text
    assert "'state_dict_ema' in last.pth" in text and "less the mean [0.5, 0.5, 0.5]" in text

"""The preprocessing that an exported file holds, against the one that it was measured on."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification

from torchsets.data._makers import cropping
from torchsets.data._own_models import _pixels
from torchsets.storage._resizing import resizing_of

LANCZOS = T.InterpolationMode.LANCZOS
KNOWN = {
    "torchvision": ImageClassification(crop_size=20, resize_size=23),
    "size": cropping(18, [0.4, 0.5, 0.6], [0.2, 0.3, 0.1])[0],
    "squashed": T.Compose([T.Resize((21, 30), LANCZOS), T.CenterCrop((20, 24)), T.PILToTensor()]),
    "own model": partial(_pixels, 3, (20, 14), [0], [1]),
    "grey": partial(_pixels, 1, (12, 12), [0.5], [0.5]),
    "Hugging Face": v2.Compose([v2.PILToTensor(), v2.Resize(23, 3), v2.CenterCrop(20)]),
    "floats in BGR": T.Compose([T.ToTensor(), T.Resize(20), T.CenterCrop(17), lambda x: x.flip(0)]),
}
OTHERS = {
    "random": T.Compose([T.RandomResizedCrop(16), T.ToTensor()]),
    "any size": T.ToTensor(),
    "not scaled": T.Compose([T.CenterCrop(16), T.ToTensor()]),
    "aliased": T.Compose([T.ToTensor(), T.Resize((16, 16), antialias=False)]),
    "mirrored": T.Compose([T.Resize((16, 16)), T.ToTensor(), lambda x: x.flip(2)]),
    "gamma": T.Compose([T.Resize((16, 16)), T.ToTensor(), torch.sqrt]),
    "contrast": T.Compose([T.Resize((16, 16)), T.RandomAutocontrast(1), T.ToTensor()]),
    "no tensor": lambda image: {"pixels": image},
}


@pytest.mark.parametrize("name", KNOWN)
def test_it_gives_the_very_pixels_for_photos_of_any_shape(name):
    preprocess, random = KNOWN[name], np.random.default_rng(1)
    resizing = resizing_of(preprocess)
    for shape in [(1, 1), (3, 200), (200, 3), (23, 23), (301, 402), *random.integers(5, 120, (12, 2))]:
        photos = random.integers(256, size=(2, *shape, 3), dtype=np.uint8)
        expected = torch.stack([preprocess(Image.fromarray(x)) for x in photos])
        torch.testing.assert_close(resizing(torch.from_numpy(photos)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_preprocessing_is_not_mistaken_for_one(name):
    assert resizing_of(OTHERS[name]) is None

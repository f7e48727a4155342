"""A page gives away no photo unless it is asked to, and never an absolute path."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import torchsets as ts

pytestmark = pytest.mark.usefixtures("in_tmp")
TOP = ts.SetClassifier(None, ts.rewards.TopK(1))
NAMES = ["a/crème #1 50%.jpg", "a/x&y's.png", "b/scan.tif"]
URLS = ["a/cr%C3%A8me%20%231%2050%25.jpg", "a/x%26y%27s.png", "b/scan.tif"]


def errors(**more):
    return ts.Outputs(logits=[[3.0, 0], [2, 0], [1, 0]], labels=[1, 1, 1], **more)


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / "photos" / name for name in NAMES]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(path)
    return paths


def urls(page, attribute):
    return re.findall(f'{attribute}="(?!data:)(.*?)"', Path(page).read_text("utf-8"))


def test_the_page_links_to_the_photos_or_embeds_them(paths, tmp_path, run, refused):
    Path("out").mkdir()
    ts.save(TOP, "p"), errors(paths=paths).save("rows.npz")
    run("evaluate p rows.npz --report out/r.html")
    expected, linked = [f"../photos/{url}" for url in URLS], Path("out/r.html").read_text("utf-8")
    assert urls("out/r.html", "href") == expected and urls("out/r.html", "src") == expected[:2]
    run("evaluate p rows.npz --report out/r.html --embed-photos")
    embedded = Path("out/r.html").read_text("utf-8")
    assert [x.count("data:image/jpeg") for x in (linked, embedded)] == [0, 3]
    assert not urls("out/r.html", "href")
    for page in (linked, embedded):
        assert tmp_path.name not in page and f"<small>{Path('b/scan.tif')}</small>" in page
    refused("evaluate p rows.npz --embed-photos", "--embed-photos is for the page that --report writes")
    refused("evaluate p out/r.html --report photos/b/scan.tif", "would be lost")


@pytest.mark.skipif(os.name == "nt", reason="Windows needs a privilege for links")
def test_a_page_in_a_linked_folder_finds_its_photos(paths):
    Path("deep/down").mkdir(parents=True)
    Path("out").symlink_to("deep/down")
    ts.report.write(TOP, errors(paths=paths), "out/r.html")
    assert [Path("deep/down", unquote(url)).resolve() for url in urls("out/r.html", "href")] == paths


@pytest.mark.parametrize("field", ["paths", "ids"])
def test_rows_without_photos_are_named_without_their_absolute_paths(field, paths, tmp_path):
    ts.report.write(TOP, errors(**{field: [paths[0], "own/name", paths[2]]}), "r.html", images=False)
    page = Path("r.html").read_text("utf-8")
    assert tmp_path.name not in page and not urls("r.html", "href")
    assert f">{Path('b/scan.tif')}<" in page and ">own/name<" in page


def test_the_images_of_a_data_set_stay_out_by_default():
    loader = DataLoader(TensorDataset(torch.rand(9, 1, 2, 2), torch.zeros(9).long()), 9)
    ts.report.write(ts.SetClassifier(torch.nn.Flatten(), ts.rewards.TopK(1)), loader, "r.html")
    page = Path("r.html").read_text("utf-8")
    assert "The most confident errors" in page and "image/jpeg" not in page

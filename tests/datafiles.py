"""Small generated files in each data set's own format. An image's brightness tells its class."""

import gzip
import hashlib
import pickle
import struct
import tarfile

import numpy as np
from PIL import Image
from torchvision import datasets


def pixels(labels, classes, shape):
    level = 20 + 200 * np.asarray(labels).reshape(-1, *[1] * len(shape)) / classes
    return (level + np.random.default_rng(len(labels)).integers(10, size=(len(labels), *shape))).astype("u1")


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def place_cifar(kind, names, root, monkeypatch):
    """Leave an archive where torchvision downloads to, so that it verifies and unpacks that one."""
    folder = root / "unpacked" / kind.base_folder
    folder.mkdir(parents=True)
    key = "fine_labels" if kind is datasets.CIFAR100 else "labels"
    for attribute, rows in (("train_list", 300), ("test_list", 100)):
        files = [folder / name for name, _ in getattr(kind, attribute)]
        for file in files:
            labels = [row % len(names) for row in range(rows // len(files))]
            file.write_bytes(pickle.dumps({"data": pixels(labels, len(names), [3072]), key: labels}))
        monkeypatch.setattr(kind, attribute, [[file.name, md5(file)] for file in files])
    meta = folder / kind.meta["filename"]
    meta.write_bytes(pickle.dumps({kind.meta["key"]: names}))
    with tarfile.open(root / kind.filename, "w:gz") as archive:
        archive.add(folder, kind.base_folder)
    monkeypatch.setattr(kind, "meta", {**kind.meta, "md5": md5(meta)})
    monkeypatch.setattr(kind, "url", (root / kind.filename).as_uri())
    monkeypatch.setattr(kind, "tgz_md5", md5(root / kind.filename))


def place_fashion_mnist(root, monkeypatch):
    raw, resources = root / "FashionMNIST/raw", []
    raw.mkdir(parents=True)
    for prefix, rows in (("train", 300), ("t10k", 100)):
        labels = (np.arange(rows) % 10).astype("u1")
        for name, array in (("images-idx3", pixels(labels, 10, [28, 28])), ("labels-idx1", labels)):
            file = raw / f"{prefix}-{name}-ubyte.gz"
            header = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
            file.write_bytes(gzip.compress(header + array.tobytes()))
            resources.append((file.name, md5(file)))
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [raw.as_uri() + "/"])
    monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)


def write_folder(root, names, rows):
    labels = [row % len(names) for row in range(rows)]
    for row, (label, image) in enumerate(zip(labels, pixels(labels, len(names), [20, 24, 3]), strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("L" if row % 7 == 0 else "RGB").save(
            root / names[label] / f"{row}.png"
        )

"""Copies count once, and rows that are equal by chance are left alone."""

import io
import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, TensorDataset

import torchsets as ts
from samples import distorted, draw, honest, votes
from torchsets._core import grouping
from torchsets.data._photo_copies import photo_groups, thumbnails


def lac(model=None, **options):
    return ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.1), progress=False, **options)


def repeated(rows, times):
    return rows[torch.randperm(times * len(rows)) % len(rows)]


def of_probs(probs):
    return ts.Outputs(probs=probs, labels=draw(probs))


@pytest.mark.parametrize("times", [2, 5])
def test_a_fit_on_copies_is_the_fit_on_the_originals(times, device):
    rows, new = distorted(1500, 10), distorted(200, 10)
    clean = ts.auto(None, rows, alpha=0.1, progress=False)
    copied = repeated(rows, times)
    found = ts.auto(
        None, ts.Outputs(logits=copied.logits.to(device), labels=copied.labels), alpha=0.1, progress=False
    )
    assert found.summary.rows == clean.summary.rows and "stage" in clean.summary.rows
    assert (found(new).mask.cpu() != clean(new).mask).sum() <= 2
    assert (found.summary.copies, clean.summary.copies) == (1500 * (times - 1), 0)
    assert f"Copies: {1500 * (times - 1)} of the rows" in found.summary.text
    threshold = found.rule.threshold.item()
    assert found.calibrate(repeated(rows, times)).rule.threshold.item() == pytest.approx(threshold, rel=1e-4)


@pytest.mark.parametrize("classes", [2, 3, 10, 100])
@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_rows_that_were_drawn_with_replacement(classes, kind):
    rows, picks = honest(1000, classes), torch.randint(1000, (1000,))
    rows = rows if kind == "logits" else ts.Outputs(probs=rows.logits.softmax(1), labels=rows.labels)
    found = lac(outputs=kind).fit(rows[picks]).summary.rows["rule"]
    assert found == pytest.approx(len(picks.unique()), abs=0 if classes > 2 else 60)


@pytest.mark.parametrize("route", ["outputs", "loader"])
def test_one_copy_from_a_second_pass_with_another_label(route):
    rows = honest(300, 20)
    logits = torch.cat([rows.logits, rows.logits[:1] * (1 + 2e-7)])
    labels = torch.cat([rows.labels, (rows.labels[:1] + 1) % 20])
    loader = list(zip(logits.split(7), labels.split(7), strict=True))
    summary = lac().fit(loader if route == "loader" else ts.Outputs(logits=logits, labels=labels)).summary
    assert (summary.copies, summary.rows) == (1, {"rule": 300})


def tree(rows):
    """Twelve leaves, whose probabilities have all their digits."""
    return torch.randn(12, 5).softmax(1)[torch.randint(12, (rows,))]


COARSE = {
    "votes": lambda n: votes(n, 4, 10),
    "many votes": lambda n: votes(n, 3, 300),
    "rounded": lambda n: (4 * torch.randn(n, 2)).softmax(1).round(decimals=3),
    "saturated": lambda n: (60 * torch.randn(n, 3)).softmax(1).half().float(),
    "a tree": tree,
}


@pytest.mark.parametrize("name", COARSE)
@pytest.mark.parametrize("rows", [60, 3000])
def test_rows_that_are_equal_by_chance_are_no_copies(name, rows):
    found = ts.SetClassifier(None, ts.rewards.TopK(1), outputs="probs").calibrate(
        of_probs(COARSE[name](rows))
    )
    assert found.summary.copies == 0


def test_the_float32_complement_of_a_rounded_probability_is_as_coarse():
    p = torch.tensor([3, 99, 48, 3, 97, 5, 66, 71, 0, 1, 15, 96, 93, 40, 19, 74, 99, 50, 90, 0]) / 100
    rows = ts.Outputs(probs=torch.column_stack([p, 1 - p]), labels=list(map(int, "10010100111000100101")))
    assert ts.SetClassifier(None, ts.rewards.TopK(1), outputs="probs").fit(rows).summary.copies == 0


def test_a_balanced_set_of_one_hot_outputs_has_no_copies():
    labels = torch.arange(500) % 50
    rows = ts.Outputs(probs=F.one_hot(labels).float(), labels=labels)
    assert lac(outputs="probs").fit(rows).summary.rows == {"rule": 500}


def test_coarse_rows_that_all_come_three_times_keep_their_own_frequencies():
    rows = of_probs(votes(800, 3, 30))
    found = lac(outputs="probs").fit(repeated(rows, 3))
    assert torch.equal(found.rule.sorted_scores, lac(outputs="probs").fit(rows).rule.sorted_scores)


def test_coarse_copies_that_cannot_be_told_apart_are_refused():
    rows = of_probs(votes(400, 30, 4))
    copied = rows[torch.cat([torch.arange(400), torch.arange(300)])]
    with pytest.raises(ValueError, match="too coarse.*--trust copies"):
        ts.SetClassifier(None, ts.rewards.TopK(1), outputs="probs").fit(copied)
    copied.ids = (np.arange(700) % 400).astype(str)
    assert ts.SetClassifier(None, ts.rewards.TopK(1), outputs="probs").fit(copied).summary.copies == 300


def test_ids_are_copies_unless_they_start_anew():
    rows, ids = honest(600), np.arange(600) % 300
    assert lac().fit(ts.Outputs(logits=rows.logits, labels=rows.labels, ids=ids)).summary.copies == 0
    again = rows[ids]
    noisy = again.logits + 0.3 * torch.randn(600, 6)
    assert lac().fit(ts.Outputs(logits=noisy, labels=again.labels, ids=ids)).summary.copies == 300


def test_a_copy_joins_the_units_that_hold_it():
    rows = honest(400)[[*range(400), 0]]
    units = torch.cat([torch.arange(400) // 2, torch.tensor([199])])
    assert lac().fit(ts.Outputs(logits=rows.logits, labels=rows.labels, units=units)).summary.rows == {
        "rule": 199
    }


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.2 * torch.randn(6), y


@pytest.mark.parametrize("streams", [True, False])
def test_a_loader_that_repeats_examples_with_new_augmentations(streams):
    rows = honest(100)
    data = Augmented(rows.logits, rows.labels)
    for loader in (
        DataLoader(data, 32, sampler=RandomSampler(data, num_samples=300)),
        DataLoader(ConcatDataset([data] * 3), 32, shuffle=True),
    ):
        summary = lac().fit(loader if streams else lac().collect(loader)).summary
        assert (summary.copies, summary.rows) == (200, {"rule": 100})


def test_trust_keeps_every_row_and_is_saved(tmp_path):
    ts.save(lac(trust=["copies"]).fit(repeated(honest(100), 2)), tmp_path / "p")
    summary = ts.load(tmp_path / "p", trust=["labels"]).summary
    assert (summary.rows, summary.trust) == ({"rule": 200}, ("copies", "labels"))
    assert "Trusted: copies." in summary.text
    with pytest.raises(ValueError, match="unknown word 'label'; the words are"):
        lac(trust=["label"])


def test_copies_of_test_rows_confirm_nothing_more():
    classifier, test = lac().fit(honest(3000)), honest(40)
    clean, copied = classifier.evaluate(test), classifier.evaluate(test[[*range(40)] * 30 + [0] * 500])
    assert copied.verdict == clean.verdict == "too few rows" and copied.coverage == pytest.approx(
        clean.coverage
    )


def test_a_monitor_counts_the_copies_in_an_input_once():
    assert ts.Monitor(lac().fit(honest(500))).update(repeated(honest(50), 4)).rows == (50, 50)


def photos(count):
    """Smooth random pictures of 32 × 32 pixels."""
    x = F.interpolate(torch.rand(count, 3, 6, 6), size=32, mode="bicubic") + 0.03 * torch.randn(
        count, 3, 32, 32
    )
    return [Image.fromarray(one) for one in (255 * x.clamp(0, 1)).byte().permute(0, 2, 3, 1).numpy()]


def versions(image):
    image.save(file := io.BytesIO(), "JPEG")
    return [image, Image.open(file), image.resize((70, 70))]


def as_input(images):
    return torch.stack([torch.tensor(np.array(x.resize((24, 24)))).permute(2, 0, 1) / 255 for x in images])


def test_the_versions_of_a_photo_are_one_group(device):
    x = as_input([one for image in photos(150) for one in versions(image)])
    assert np.array_equal(grouping.numbered(photo_groups(thumbnails(x.to(device)))), np.arange(450) // 3)


def frames(count, side):
    x = F.interpolate(torch.rand(1, 3, 8, 8), size=48, mode="bicubic") + 0.01 * torch.randn(count, 3, 48, 48)
    for frame, (down, across) in zip(x, torch.randint(48 - side, (count, 2)).tolist(), strict=True):
        frame[:, down : down + side, across : across + side] = 1
    return x


@pytest.mark.parametrize("side", [1, 3, 10])
def test_frames_of_a_fixed_camera_are_no_copies(side):
    assert len(set(photo_groups(thumbnails(frames(500, side))))) == 500


def test_copies_of_a_fixed_cameras_frames_are_found():
    x = frames(60, 8)
    groups = photo_groups(thumbnails(torch.cat([x, x + 0.01 * torch.randn_like(x)])))
    assert np.array_equal(groups[:60], groups[60:]) and len(set(groups)) > 50


def test_no_version_of_a_photo_that_trained_a_probe_sets_a_threshold(tmp_path):
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 300), nn.Tanh(), nn.Linear(300, 7))
    images, labels = photos(200), torch.randint(4, (200,))
    x = as_input([one for image in images for one in versions(image)])
    loader = DataLoader(TensorDataset(x, labels.repeat_interleave(3)), 64, shuffle=True)
    model, outputs = ts.probe(network, loader, layer="3", progress=False)
    outputs.save(tmp_path / "rows.npz")
    new = [(as_input(photos(500)), torch.randint(4, (500,)))]
    for rows in (ts.Outputs.load(tmp_path / "rows.npz"), loader):
        classifier = lac(model, trust=["labels"]).fit(rows)  # They are random, and so can only be memorised.
        assert (classifier.summary.rows, classifier.summary.copies) == ({"probe": 140, "rule": 60}, 400)
        assert classifier.evaluate(new).coverage > 0.78


def test_groups_against_a_search():
    keys = np.random.default_rng(0).integers(60, size=(2, 40))
    linked = (keys[:, :, None] == keys[:, None]).any(0)
    for k, i, j in itertools.product(range(40), repeat=3):
        linked[i, j] |= linked[i, k] & linked[k, j]
    groups = grouping.joined(40, *keys)
    assert np.array_equal(groups[:, None] == groups, linked)
    assert grouping.places(groups).tolist() == [(groups[:i] == groups[i]).sum() for i in range(40)]

"""Class names and repeated rows behind wrappers and samplers, unusual models, and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.transforms import ToTensor

import datafiles
import torchsets as ts
from data.test_models import dataset, everything, hugging_face, small

TOP = ts.rewards.TopK(1)


def named(names):
    rows = data.TensorDataset(torch.randn(4, 3, 32, 32), torch.zeros(4, dtype=torch.long))
    rows.classes = list(names)
    return rows


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda m: torch.compile(nn.DataParallel(m), backend="eager")]
)
def test_a_wrapped_models_class_order_is_compared(wrap):
    classifier = ts.SetClassifier(wrap(hugging_face(id2label=dict(enumerate("abc")))), TOP)
    with pytest.raises(ValueError, match="order"):
        classifier.collect(DataLoader(named("bac")))


@pytest.mark.parametrize(
    "rows",
    [
        ConcatDataset([named("bac"), named("bac")]),
        ConcatDataset([named("abc"), Subset(named("bac"), [0])]),
        Subset(ConcatDataset([named("bac")]), [0]),
    ],
)
def test_the_class_order_of_joined_data_sets_is_compared(rows):
    with pytest.raises(ValueError, match="order"):
        ts.SetClassifier(hugging_face(num_labels=3), TOP, classes=list("abc")).collect(DataLoader(rows))


def test_timm_sorts_its_folders_naturally(tmp_path):
    datafiles.write_folder(tmp_path, ["class2", "class10"], 4)
    loader = DataLoader(timm.data.ImageDataset(str(tmp_path), transform=ToTensor()))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    assert ts.SetClassifier(model, TOP).collect(loader).classes == ("class2", "class10")
    with pytest.raises(ValueError, match="order"):
        ts.SetClassifier(model, TOP, classes=["class10", "class2"]).collect(loader)


def test_real_names_win_over_placeholders():
    rows = named(["owl", "cod", "eel"])
    classifier = ts.SetClassifier(hugging_face(num_labels=3), ts.Conformal(ts.scores.LAC(), 0.5))
    assert classifier.calibrate(DataLoader(rows))(rows.tensors[0]).classes == ("owl", "cod", "eel")


def test_an_exported_model():
    model, loader = small().eval(), DataLoader(dataset(), 50)
    x, batch = loader.dataset.tensors[0], ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, (x,), dynamic_shapes=batch).module()
    one, other = (
        ts.SetClassifier(m, ts.Conformal(ts.scores.APS(), 0.3)).calibrate(loader) for m in (model, exported)
    )
    assert torch.equal(one(x).mask, other(x).mask) and torch.equal(one(x).mask, other.eval()(x).mask)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_multilabel_model_gets_no_silent_softmax(wrap):
    model, x = (
        hugging_face(num_labels=3, problem_type="multi_label_classification"),
        torch.randn(2, 3, 32, 32),
    )
    with pytest.warns(UserWarning, match='outputs="multilabel"'):
        ts.SetClassifier(wrap(model), TOP)
    probs = ts.SetClassifier(model, ts.multilabel.Hamming(), outputs="multilabel")(x).probs
    torch.testing.assert_close(probs, model.eval()(x).logits.sigmoid().detach())


ROWS = dataset(20)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(ROWS, batch_sampler=data.BatchSampler(data.RandomSampler(ROWS, True), 5, False)),
        DataLoader(ROWS, batch_sampler=[[0, 1], [2, 0]]),
        DataLoader(ROWS, 5, sampler=data.RandomSampler(ROWS, num_samples=21)),
        DataLoader(ROWS, 5, sampler=data.SubsetRandomSampler([1, 2, 1])),
        DataLoader(ROWS, 5, sampler=[3, 4, 3]),
        DataLoader(Subset(ROWS, [0, 0, 1]), 5),
    ],
)
def test_rows_that_a_loader_repeats_are_known_as_copies(loader):
    found = ts.SetClassifier(small(), TOP).collect(loader)
    same = torch.isclose(found.logits[:, None], found.logits, atol=1e-6).all(2)
    assert torch.equal(found.copies[:, None] == found.copies, same) and same.sum() > len(found)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(ROWS, batch_sampler=[[0, 1], [2, 3]]),
        DataLoader(ROWS, 3, sampler=data.RandomSampler(ROWS, num_samples=4)),
        DataLoader(ROWS, 3, sampler=data.WeightedRandomSampler(torch.ones(20), 4, replacement=False)),
    ],
)
def test_distinct_rows_get_none(loader):
    assert len(ts.SetClassifier(small(), TOP).collect(loader)) == 4


def test_threads_on_a_classifier_that_was_never_put_in_eval_mode():
    model, rows = small(), dataset(200)
    classifier, inputs = everything(model, features="fc").fit(DataLoader(rows, 50)), rows.tensors[0].split(2)
    alone = [classifier(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(classifier, inputs * 8))
    for one, other in zip(alone * 8, together, strict=True):
        assert torch.equal(one.probs, other.probs) and torch.equal(one.uncertainty, other.uncertainty)
    assert all(layer.training for layer in model.modules()) and model.norm.num_batches_tracked == 0

"""SetClassifier around real networks, and the batches that loaders give."""

import copy
from collections import OrderedDict

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchsets as ts
from samples import same_state
from torchsets import heads, rewards, scores

TOP = rewards.TopK(1)


def small():
    layers = {"body": nn.Linear(5, 8), "norm": nn.BatchNorm1d(8), "drop": nn.Dropout(), "fc": nn.Linear(8, 3)}
    return nn.Sequential(OrderedDict(layers))


def dataset(rows=120):
    return TensorDataset(torch.randn(rows, 5), torch.randint(3, (rows,)))


def everything(model, **arguments):
    rule, selector = ts.Conformal(scores.LAC(), 0.3), ts.Selector(accept_rate=0.8)
    return ts.SetClassifier(model, rule, selector=selector, head=heads.Residual(), **arguments)


def hugging_face(**arguments):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=32, patch_size=16, **sizes, **arguments)
    return transformers.ViTForImageClassification(config)


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (lambda: torchvision.models.resnet18(num_classes=3), "fc"),
        (lambda: timm.create_model("mobilenetv3_small_050", num_classes=3), "classifier"),
        (lambda: hugging_face(num_labels=3), "classifier"),
    ],
    ids=["torchvision", "timm", "transformers"],
)
def test_networks(build, layer, device):
    model, x, y = build().to(device), torch.randn(60, 3, 32, 32), torch.randint(3, (60,))
    classifier = everything(model, features=layer)
    outputs = classifier.collect(DataLoader(TensorDataset(x, y), 60))
    prediction = classifier.fit(outputs)(x)
    with torch.no_grad():
        result = model.eval()(x.to(device))
        torch.testing.assert_close(
            model.get_submodule(layer)(outputs.features.to(device)).cpu(), outputs.logits
        )
    torch.testing.assert_close(prediction.probs, getattr(result, "logits", result).softmax(1))
    assert prediction.mask.device == prediction.accepted.device == device
    assert torch.equal(prediction.mask, classifier(outputs).mask)


def test_the_model_runs_once_and_is_left_untouched():
    model, seen = small(), []
    model.drop.eval()
    model.body.requires_grad_(False)
    model.register_forward_pre_hook(lambda m, args: seen.append((len(args[0]), m.norm.training)))
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    classifier = everything(model, features="fc").fit(DataLoader(dataset(), 50))
    assert seen == [(50, False), (50, False), (20, False)]
    assert [m.training for m in model.modules()] == modes
    assert not classifier.train()(torch.randn(4, 5)).probs.requires_grad
    assert seen[-1] == (4, False) and same_state(model.state_dict(), before)
    assert [p.requires_grad for p in model.parameters()] == [False] * 2 + [True] * 4
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(RuntimeError):
        classifier(torch.randn(4, 6))
    assert not model.fc._forward_pre_hooks


def test_half_rounds_the_model_alone(device):
    classifier = everything(small(), features="fc").fit(DataLoader(dataset(), 50))
    before = {key: x.clone() for key, x in classifier.state_dict().items() if not key.startswith("model.")}
    classifier.to(device).half()
    assert classifier.model.fc.weight.dtype == torch.float16 and classifier.rule.threshold.device == device
    assert same_state({key: classifier.state_dict()[key].cpu() for key in before}, before)
    with pytest.raises(ts.NotCalibratedError, match="model's weights changed"):
        classifier(torch.randn(2, 5).half())
    classifier.trust = ["model"]
    assert classifier(torch.randn(2, 5).half()).probs.dtype == torch.float32


def test_features_are_the_input_even_of_a_layer_that_works_in_place():
    x = torch.randn(9, 3)
    classifier = ts.SetClassifier(nn.Sequential(nn.ReLU(inplace=True)), TOP, features="0")
    assert torch.equal(classifier.collect([x.clone()]).features, x)


def test_batch_formats():
    model, (x, y) = small().eval(), dataset(6).tensors
    for batch, unpack in [
        ((x, y), None),
        ([x, y.tolist(), ["a path"] * 6], None),
        ({"input": x, "labels": y[:, None]}, None),
        ({"image": x, "target": y}, lambda batch: (batch["image"], batch["target"])),
    ]:
        outputs = ts.SetClassifier(model, TOP, unpack=unpack).collect(iter([batch, batch]))
        assert torch.equal(outputs.logits, model(x).repeat(2, 1)) and torch.equal(outputs.labels, y.repeat(2))
    assert ts.SetClassifier(model, TOP).collect(DataLoader(x, 4)).labels is None


def test_hugging_face_batches_and_names():
    model, x = hugging_face(id2label={1: "dog", 0: "cat"}), torch.randn(4, 3, 32, 32)
    classifier = ts.SetClassifier(model, rewards.TopK(2))
    outputs = classifier.collect([transformers.BatchFeature({"pixel_values": x, "labels": [0, 1, 1, 0]})])
    assert outputs.classes == ("cat", "dog") and outputs.labels.tolist() == [0, 1, 1, 0]
    assert sorted(classifier({"pixel_values": x}).names()[0]) == ["cat", "dog"]
    assert torch.equal(classifier(pixel_values=x).probs, classifier(x).probs)
    with pytest.raises(ValueError, match="label 0 is 'dog' in `classes` but 'cat' in the model's id2label"):
        ts.SetClassifier(model, TOP, classes=["dog", "cat"])
    images = TensorDataset(x, torch.zeros(4).long())
    images.classes = ["dog", "cat"]
    with pytest.raises(ValueError, match="different orders"):
        classifier.collect(DataLoader(images))


def test_an_id2label_from_before_the_last_layer_was_replaced():
    model = hugging_face(num_labels=5)
    model.classifier = nn.Linear(16, 3)
    prediction = ts.SetClassifier(model, TOP)(torch.randn(2, 3, 32, 32))
    assert prediction.mask.shape == (2, 3) and prediction.classes is None


def test_class_names_of_the_data_set():
    rows = dataset()
    loader = DataLoader(Subset(Subset(rows, range(50)), range(40)), 40)
    rule = rewards.Hierarchical(ts.Taxonomy.from_paths(["x/a", "y/b", "x/c"]), 0.5, 0.1)
    for rows.classes in (["a", "c", "b"], ["a", "c"]):
        with pytest.raises(ValueError, match="label 1 is .* reorder"):
            ts.SetClassifier(small(), rule).calibrate(loader)
    rows.classes = ["n01", "n02", "n03"]
    assert ts.SetClassifier(small(), rule).calibrate(loader).classes == ("a", "b", "c")
    rows.classes = ["2", "1", "0"]
    unnamed = ts.Conformal(scores.Composite(ts.Taxonomy.from_blocks([0, 1, 0]), 0.5), 0.1)
    assert ts.SetClassifier(small(), unnamed).calibrate(loader)(torch.randn(1, 5)).classes == ("2", "1", "0")


def test_values_per_row_and_units_come_with_the_batch():
    (x, y), cost = dataset(4).tensors, torch.tensor([0, 0, 2.0, 2.0])
    extras = {"cost": cost, "units": ["a", "b", "a", "c"]}
    for batch in [(x, y, {**extras, "path": None}), {"input": x, "labels": y, **extras}]:
        classifier = ts.SetClassifier(small(), rewards.Linear(0.1))
        outputs = classifier.collect([batch, batch])
        assert outputs.units.tolist() == [0, 1, 0, 2] * 2
        assert classifier(outputs).mask.sum(1).tolist() == [3, 3, 0, 0] * 2


@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_views_and_temperature(kind):
    model, x = small().eval(), torch.randn(7, 5)
    if kind == "probs":
        model.append(nn.Softmax(1))
    classifier = ts.SetClassifier(model, TOP, outputs=kind, views=[torch.neg, torch.abs], temperature=2)
    mean = (model(-x) + model(x.abs())) / 2
    expected = ((mean if kind == "logits" else mean.log()) / 2).softmax(1)
    outputs = classifier.collect([x])
    torch.testing.assert_close(classifier(x).probs, expected)
    torch.testing.assert_close(classifier(outputs).probs, expected)
    assert outputs.view_logits.shape == (7, 2, 3)
    with pytest.raises(ValueError, match="have 2 views, but the classifier has 0"):
        ts.SetClassifier(model, TOP, outputs=kind)(outputs)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (dataset(), "put a data set in a DataLoader"),
        (torch.randn(4, 5), "expected a loader"),
        ([], "no rows"),
        (["text"], "unpack="),
        ([torch.randn(4, 5)], "no labels"),
        ([(torch.randn(4, 5), torch.zeros(3).long())], r"labels .* \[4\]; got \[3\]"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ts.SetClassifier(small(), ts.Conformal(scores.LAC(), 0.1)).calibrate(data)


def test_a_bad_row_is_named_by_its_place_in_the_data():
    rows = dataset()
    rows.tensors[0][77] = torch.nan
    with pytest.raises(ValueError, match="row 77"):
        ts.SetClassifier(small(), TOP).collect(DataLoader(rows, 10))


def test_bad_models_and_layers():
    with pytest.raises(ValueError, match="'head' is not a layer .* 'fc'"):
        ts.SetClassifier(small(), TOP, features="head")
    shared = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="ran 2 times"):
        ts.SetClassifier(nn.Sequential(shared, shared), TOP, features="0")(torch.randn(2, 3))
    with pytest.raises(TypeError, match="got a tuple"):
        ts.SetClassifier(nn.GRU(3, 3), TOP)(torch.randn(2, 3))

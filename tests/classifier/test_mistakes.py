"""Mistakes with the data: each run is refused, or keeps its promise."""

import random
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchsets as ts
from samples import honest
from torchsets._core.errors import TooFewRowsWarning

NAMES = [f"{letter}-class" for letter in "qwertyuiopas"]


def population(rows, classes=12, gap=2.5, shares=None):
    """Calibrated logits of a good model, and the true classes."""
    labels = (torch.ones(classes) if shares is None else shares).multinomial(rows, True)
    return gap * (torch.randn(rows, classes) + gap * F.one_hot(labels, classes)), labels


def lac(**options):
    return ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1), progress=False, **options)


def swap(labels):
    return torch.where(labels == 3, 7, torch.where(labels == 7, 3, labels))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: (y + 1) % 12, "too high by one"),
        (lambda y: torch.tensor(sorted(range(12), key=str)).argsort()[y], "order of text"),
        (lambda y: torch.tensor([sorted(NAMES).index(name) for name in NAMES])[y], "alphabetical order"),
        (lambda y: (5 * y + 2) % 12, r"'e-class' \(2\) as 'q-class' \(0\)|another order"),
        (lambda y: torch.tensor([1, 2, 0, *range(3, 12)])[y], r"'w-class' \(1\) as 'q-class' \(0\)"),
        (swap, r"labels of 'r-class' \(3\) and 'i-class' \(7\) are probably swapped"),
        (lambda y: y[torch.randperm(len(y))], "belong to other rows"),
    ],
)
def test_labels_that_do_not_fit_are_named_before_anything_is_learned(change, words, monkeypatch):
    logits, labels = population(1500)
    rows = ts.Outputs(logits=logits, labels=change(labels), classes=NAMES)
    monkeypatch.setattr(ts.stages.Stacked, "fit", None)
    with pytest.raises(ValueError, match=f"(?:{words}).*--trust labels"):
        ts.auto(None, rows, risk=0.1)
    assert lac(trust=["labels"]).fit(rows).summary.trust == ("labels",)


def test_an_offset_shows_with_one_row_for_each_class():
    logits = torch.randn(300, 300) + 4 * torch.eye(300)
    with pytest.raises(ValueError, match="too low by one"):
        lac().fit(ts.Outputs(logits=logits[1:], labels=torch.arange(299)))


def test_labels_are_compared_among_the_allowed_classes():
    logits, labels = population(900, 3)
    rows = ts.Outputs(logits=torch.cat([logits, logits + 1], 1), labels=labels)
    assert lac(allowed=[0, 1, 2]).fit(rows).summary.coverage == 0.9
    with pytest.raises(ValueError, match="class 0 as class 3"):
        lac().fit(rows)


def test_a_class_that_the_model_knows_by_a_neighbours_name_is_no_mistake():
    logits, labels = population(2000, shares=torch.arange(12.0).clamp(max=1))
    logits[:, 0] = logits[:, 1] + 1
    assert lac().fit(ts.Outputs(logits=logits, labels=labels)).summary.coverage == 0.9


@pytest.mark.parametrize("rows", [20, 100, 2000])
def test_weak_lopsided_and_flawless_models_pass(rows):
    tail = 0.01 ** torch.linspace(0, 1, 12)
    for _ in range(5):
        weak, lopsided = population(rows, gap=0.5), population(rows, gap=1.5, shares=tail.flip(0))
        flawless = population(rows, gap=8)
        for logits, labels in (
            (20 * weak[0], weak[1]),
            (lopsided[0] + tail.log(), lopsided[1]),
            (0.002 * flawless[0], flawless[1]),
        ):
            assert lac().fit(ts.Outputs(logits=logits, labels=labels)).summary.rows == {"rule": rows}


@pytest.mark.parametrize("scale", [0.05, 1, 20])
@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_labels_that_are_the_models_answers(scale, method):
    logits = scale * population(400)[0]
    with pytest.raises(ValueError, match="the model's own answers.*--trust labels"):
        getattr(lac().fit(honest(100, 12)), method)(ts.Outputs(logits=logits, labels=logits.argmax(1)))


def test_test_labels_in_another_numbering_are_never_kept():
    classifier, (logits, labels) = lac().fit(honest(3000, 12)), population(3000)
    (promise,) = classifier.evaluate(ts.Outputs(logits=logits, labels=(labels + 1) % 12)).promises
    assert promise["verdict"] == "broken" and "too high by one" in promise["why"]
    logits, labels = population(3000, 100, 4)
    with pytest.raises(ValueError, match="swapped"):
        lac().fit(honest(3000, 100)).evaluate(ts.Outputs(logits=logits, labels=swap(labels)))


def test_probabilities_in_place_of_logits():
    for classes, rows in ((2, 3), (3, 1), (10, 1)):
        classifier, probs = lac().fit(honest(100, classes)), torch.randn(rows, classes).softmax(1)
        with pytest.raises(ValueError, match="look like probabilities.*--trust logits"):
            classifier(probs)
        classifier.trust = ["logits"]
        assert len(classifier(probs)) == rows
    binary = lac().fit(honest(100, 2))
    assert len(binary([[0.3, 0.7]])) == len(binary([[0.0, 1.0]])) == 1
    one_by_one = [(row[None].softmax(1), label[None]) for row, label in zip(*population(30, 2), strict=True)]
    with pytest.raises(ValueError, match="look like probabilities"):
        lac().fit(one_by_one)


def test_a_preprocessing_that_is_replaced():
    model, loader = nn.Linear(3, 4), [(torch.randn(99, 3), torch.randint(4, (99,)))]
    model.preprocess = lambda image: torch.tensor(list(image.resize((4, 4)).tobytes())) / 255
    classifier = ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.1)).fit(loader)
    classifier(loader[0][0])
    model.preprocess = lambda image: torch.tensor(list(image.resize((4, 4)).tobytes())) / 128
    with pytest.raises(ts.NotCalibratedError, match="preprocessing changed.*--trust model"):
        classifier(loader[0][0])
    assert classifier.summary.coverage is None and classifier.calibrate(loader).summary.coverage == 0.9


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("digits", [1, 2, 3])
def test_the_fitted_rows_confirm_nothing_when_they_are_rounded(classes, digits, tmp_path):
    rows = honest(3000, classes)
    ts.save(lac().fit(rows), tmp_path / "p")
    classifier, order = ts.load(tmp_path / "p"), torch.randperm(3000)
    for some in [order] + [order[:2000]] * (classes > 2):
        again = ts.Outputs(logits=rows.logits.round(decimals=digits), labels=rows.labels)[some]
        assert "seem to have calibrated" in classifier.evaluate(again).promises[0]["why"]
    assert "seem to have" not in classifier.evaluate(honest(3000, classes)).promises[0]["why"]


def test_the_summary_says_what_data_a_classifier_holds():
    rows = ts.Outputs(logits=torch.randn(400, 3), features=torch.randn(400, 50))
    classifier = ts.SetClassifier(None, ts.rewards.TopK(1), unknown=ts.Unknown(0.1)).fit(rows)
    assert (
        "holds data from the held-out rows: the unknown keeps 200 rows of 50 numbers"
        in classifier.summary.text
    )
    assert "Data" not in lac().fit(honest(100)).summary.text


def copies(logits, labels):
    rows = torch.arange(random.choice([2, 5]) * 700) % 700
    return logits[rows], labels[rows]


def resampled(logits, labels):
    rows = torch.randint(1000, (3000,))
    return logits[rows], labels[rows]


def two_names(logits, labels):
    one, other = random.sample(range(12), 2)
    return logits, torch.where(labels == one, other, torch.where(labels == other, one, labels))


MISTAKES = {
    "copies": copies,
    "resampled": resampled,
    "renumbered": lambda logits, labels: (logits, torch.randperm(12)[labels]),
    "two names": two_names,
    "own answers": lambda logits, _: (logits, logits.argmax(1)),
    "probabilities": lambda logits, labels: (logits.softmax(1), labels),
    "rounded": lambda logits, labels: (logits.round(decimals=1), labels),
    "half": lambda logits, labels: (logits.half(), labels),
}


def test_each_run_is_refused_or_keeps_its_promise():
    """The limits are 3.5 standard errors off for the smallest calibration here, of 700 rows."""
    random.seed(0)
    new, outcomes = ts.Outputs(**dict(zip(("logits", "labels"), population(20000), strict=True))), Counter()
    for _ in range(40):
        logits, labels = population(2000)
        made = sorted(random.sample(list(MISTAKES), random.choice([1, 1, 2])), key=list(MISTAKES).index)
        for name in made:
            logits, labels = MISTAKES[name](logits, labels)
        labels = F.one_hot(labels, 12) if random.random() < 0.2 else labels
        target = random.choice([{"alpha": 0.1}, {"risk": 0.1}])
        try:
            with warnings.catch_warnings(action="ignore", category=TooFewRowsWarning):
                found = ts.auto(None, ts.Outputs(logits=logits, labels=labels), progress=False, **target)
        except ValueError as error:
            assert "--trust" in str(error) and not set(made) <= {"copies", "resampled", "rounded", "half"}
            outcomes["refused"] += 1
            continue
        prediction = found(new)
        hits = prediction.mask[torch.arange(20000), new.labels].float()
        assert hits.mean() > 0.86 if "alpha" in target else hits[prediction.accepted].mean() > 0.885, made
        outcomes["kept"] += 1
    assert min(outcomes["refused"], outcomes["kept"]) >= 10


@pytest.mark.slow
def test_real_logits_with_each_row_twice(data):
    rows = ts.Outputs.load(data / "cifar100_densenet.npz")
    found = ts.auto(None, rows[torch.arange(10000) % 5000], alpha=0.1, progress=False)
    assert found.evaluate(rows[5000:]).coverage == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("first", [0, 500])
def test_unfamiliar_photos_that_a_model_takes_for_other_classes(first):
    """It ranks the true class second, and names one wrong class for a third of each label's rows."""
    labels = first + torch.arange(600) % 6
    wrong = torch.where(torch.rand(600) < 0.35, labels + 100, torch.randint(1000, (600,)))
    logits = torch.randn(600, 1000) + 5 * F.one_hot(labels, 1000) + 9 * F.one_hot(wrong, 1000)
    assert lac().fit(ts.Outputs(logits=logits, labels=labels)).summary.coverage == 0.9
    with pytest.raises(ValueError, match="another order"):
        lac().fit(ts.Outputs(logits=logits.roll(7, 1), labels=labels - first))


def test_the_checks_take_any_valid_rows():
    """Few rows, equal ones, masked classes and huge logits: each fits, or is refused by a check."""
    random.seed(0)
    changes = [
        lambda x: x,
        torch.zeros_like,
        torch.round,
        lambda x: x.masked_fill(x < x.median(1, keepdim=True).values, -torch.inf),
        lambda x: 1e30 * x.double(),
        lambda x: x[:1].expand_as(x),
        lambda x: x.half(),
    ]
    fitted = 0
    for _ in range(150):
        rows, classes = random.choice([1, 2, 3, 17, 90]), random.choice([2, 3, 40])
        logits, labels = population(rows, classes)
        more = {
            "units": torch.randint(5, (rows,)),
            "ids": [random.choice(["", "a", str(row)]) for row in range(rows)],
            "features": torch.zeros(rows, 3),
        }
        more = {name: x for name, x in more.items() if random.random() < 0.3}
        outputs = ts.Outputs(logits=random.choice(changes)(logits), labels=labels, **more)
        try:
            with (
                warnings.catch_warnings(action="error"),
                warnings.catch_warnings(action="ignore", category=UserWarning),
            ):
                fitted += lac().fit(outputs).evaluate(outputs).verdict != "kept"
        except ValueError as error:
            assert "--trust" in str(error)
    assert fitted > 130


def test_a_renumbering_among_very_many_classes():
    labels = torch.arange(40) % 4
    logits = torch.randn(40, 100_000) + 12 * F.one_hot(labels + 90_000, 100_000)
    with pytest.raises(ValueError, match="class 0 as class 90000"):
        lac().fit(ts.Outputs(logits=logits, labels=labels))

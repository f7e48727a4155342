"""ts.save and ts.load."""

import copy
import inspect
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import datafiles
import torchsets as ts
from samples import draw, every_score, honest, tagged, telling
from torchsets import config, heads, multilabel, rewards, scores
from torchsets._parts.part import title
from torchsets.rewards import _block

TAXONOMY = ts.Taxonomy.from_paths(["x/<b>", "y/é 猫", "x/c", "z/d", "y/e", "x/c"])
TREE = ts.Taxonomy.from_paths(["p/q/a", "p/q/b", "p/c", "r/d", "e", "e"])
STORED = Path(__file__).parents[1] / "stored"
QUICK = ts.SeleTrainer(epochs=6, lr=0.03, weight_decay=(0.01, 0.1), progress=False)

RULES = [
    rewards.Additive(lambda m: torch.where(m == 2, torch.inf, 0.1 * m), [1, 2, 1, 1, 0.5, 1]),
    rewards.Linear(0.2),
    rewards.Proportional(0.2),
    rewards.Relative(0.5),
    rewards.Multiplicative(lambda m: m**-0.7),
    rewards.TopK(2),
    rewards.Reject(0.5),
    rewards.FBeta(float("inf")),
    rewards.Utility(1.6, 0.6),
    rewards.Discounted(0.5, TAXONOMY, 0.3),
    rewards.Mass(0.8),
    rewards.IndifferenceZone(0.5),
    rewards.CostMatrix(1 - torch.eye(6)),
    rewards.Composite(TREE.cut(1), 0.05, 0.2),
    rewards.Hierarchical(ts.Taxonomy.from_blocks([5, 2, 5, 2, 0, 0]), 0.7, 0.4),
    rewards.BlockAdditive(TAXONOMY, lambda k, j, o: 0.03 * j * (k + 1) + 0.1 * o),
    rewards.BlockMultiplicative(TAXONOMY, lambda k, j, o: 1 / (j + 2 * o), max_size=3),
    rewards.BlockErrors(TAXONOMY, lambda k, w, o, m: 0.05 * w + 0.1 * o + 0.01 * m),
    rewards.Node(TREE, lambda m: m**-0.4),
    rewards.TreeDiscounted(TREE, 0.9, 0.8),
    rewards.TreeConstrained(TREE, 3, 1),
    *(ts.Conformal(score, 0.2) for score in every_score(TAXONOMY)),
    ts.Conformal(scores.RAPS(0.1, 1, randomized=True), 0.2, delta=0.1, by=TAXONOMY, non_empty=True),
    ts.Conformal(scores.LAC(), 0.2, by=[0, 1, 0, 1, 2, 2]),
    ts.Conformal(scores.LAC(), 0.2, by="cluster"),
    ts.Conformal(scores.LAC(), 0.2, by="group"),
    ts.Conformal(ts.Tuned([scores.LAC(), scores.APS()], rewards.Additive(lambda m: 0.1 * m)), 0.2),
    ts.Conformal(scores.Prevalence(range(1, 7), [2] * 6), 0.2, average="macro", class_weights=[1, 2] * 3),
    ts.WeightedConformal(scores.LAC(), 0.2),
    ts.WeightedConformal(scores.LAC(), 0.2, class_weights=range(1, 7)),
    ts.CovariateConformal(scores.LAC(), 0.2, log=True),
    ts.AverageSize(scores.APS(), 2),
]
LABEL_RULES = [
    multilabel.Additive(lambda m: 0.1 * m),
    multilabel.Multiplicative(lambda m: 0.8**m),
    multilabel.Conformal(0.2, control="share"),
    multilabel.ExactMatch(),
    multilabel.FMeasure(),
    multilabel.Hamming(),
]
HEADS = [
    heads.Residual(8),
    heads.Stacked(50),
    heads.Linear(),
    heads.Quadratic(),
    heads.PlugIn(),
    heads.Margin(),
    heads.Entropy(),
    heads.MaxLogit(2),
]
SELECTORS = [
    {"accept_rate": 0.7},
    {"accept_rate": 0.7, "randomized": True},
    {"cost": 0.3},
    {"cost": 0.3, "true_risk": True},
    {"risk": 0.3},
    {"accept_rate": 0.7, "by": "class", "min_rows": 5},
    {"risk": [0.5, 0.6, 0.7], "delta": 0.2, "by": TAXONOMY},
    {"risk": 0.4, "delta": 0.2, "max_loss": 1},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "predictor.safetensors"


def rich(count):
    rows = telling(count)
    rows.per_row = {
        "group": torch.randint(3, (count,)),
        "weight": torch.rand(count),
        "covariates": torch.rand(count, 2),
    }
    return rows


def assert_alike(one, other, x):
    first, second = one(x), other(x)
    for name in ("mask", "probs", "uncertainty", "accepted"):
        assert torch.equal(getattr(first, name), getattr(second, name))
    assert first.classes == second.classes and one.summary.rows == other.summary.rows


def assert_round_trip(classifier, path, rows):
    ts.save(classifier.fit(rows), path)
    again = ts.load(path)
    assert_alike(classifier, again, rows[:200])
    assert dict(classifier.drift(rows)) == dict(again.drift(rows))
    ts.save(again, path)
    assert_alike(again, ts.load(path), rows[:200])
    if "random" not in str(classifier):  # The two have drawn different numbers by now.
        assert_alike(classifier.calibrate(rows), again.calibrate(rows), rows[:200])


def test_every_part_is_here():
    tested = {type(module) for part in RULES + LABEL_RULES + HEADS for module in part.modules()}
    parts = {kind for kind in config._TYPES.values() if inspect.isclass(kind)}
    assert parts - tested == {
        ts.SetClassifier,
        ts.Coarse,
        ts.Selector,
        ts.SeleTrainer,
        ts.views.View,
        heads.FromFeatures,
        ts.stages.Affine,
        ts.Unknown,
        ts.OnlineConformal,
        ts.FullConformal,
    }


@pytest.mark.parametrize("rule", RULES + LABEL_RULES, ids=title)
def test_every_rule(rule, path):
    kind, rows = ("multilabel", tagged(900)) if rule in LABEL_RULES else ("logits", rich(900))
    selector = ts.Selector(accept_rate=0.7)
    assert_round_trip(
        ts.SetClassifier(None, copy.deepcopy(rule), selector=selector, outputs=kind), path, rows
    )


@pytest.mark.filterwarnings("ignore:no threshold", "ignore:the head's", "ignore:cost=", "ignore:alpha=")
@pytest.mark.parametrize("seed", range(28))
def test_random_combinations(seed, path):
    pick = random.Random(seed)
    head, selector = copy.deepcopy(HEADS[seed % len(HEADS)]), pick.choice(SELECTORS)
    more = pick.choice([{}, {"temperature": "fit"}, {"priors": range(1, 7), "model_priors": [1] * 6}])
    classifier = ts.SetClassifier(
        None,
        copy.deepcopy(pick.choice(RULES)),
        head=None if "true_risk" in selector else head,
        selector=ts.Selector(**selector),
        loss=pick.choice(["miss", "top1", rewards.Multiplicative(lambda m: 1 / m)]),
        trainer=QUICK,
        seed=seed,
        **more,
    )
    assert_round_trip(classifier, path, rich(1500))


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 6))


def with_model(model, **more):
    x = torch.randn(300, 4)
    classifier = ts.SetClassifier(model, ts.Conformal(scores.LAC(), 0.1), progress=False, **more)
    return classifier.fit([(x, torch.randint(6, (300,)))]), x


def test_the_model_is_asked_for_and_must_be_the_same(path, device):
    model = network().to(device)
    classifier, x = with_model(
        model, classes=list("abcdef"), head=heads.Linear(), features="2", trainer=QUICK
    )
    ts.save(classifier, path)
    assert not any("model" in name for name in safetensors.torch.load_file(path))
    assert_alike(classifier, ts.load(path, copy.deepcopy(model)), x)
    assert_alike(classifier, ts.load(path, stored_outputs=True).to(device), classifier.collect([x]))
    ts.load(path, copy.deepcopy(model).double())
    with pytest.raises(ValueError, match=r"pass it as ts.load\(path, model\)"):
        ts.load(path)
    with pytest.raises(ValueError, match="fitted with features='2'"):
        ts.load(path, model, features="0")
    model[1].running_mean += 1e-3
    with pytest.raises(ValueError, match="weights differ.*check_weights=False"):
        ts.load(path, model)
    assert ts.load(path, model, check_weights=False).model is model
    with pytest.raises(ts.NotCalibratedError, match="weights changed.*calibrate"):
        ts.save(classifier, path)
    with pytest.raises(ValueError, match="weights differ"):
        ts.load(path, model)


def test_a_predictor_from_stored_outputs_takes_a_model(path):
    model, x = network().eval(), torch.randn(300, 4)
    stored = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1))
    ts.save(stored.calibrate(ts.Outputs(logits=model(x), labels=draw(model(x).softmax(1)))), path)
    assert torch.equal(ts.load(path, model)(x).mask, stored(model(x)).mask)


def test_views_are_stored_or_asked_for(path):
    model, views = network(), [lambda x: x, nn.Tanh()]
    classifier, x = with_model(model, views=views)
    ts.save(classifier, path)
    with pytest.raises(ValueError, match="own Tanh and function in its views.*views=…"):
        ts.load(path, model)
    with pytest.raises(ValueError, match="other parts: classifier.views"):
        ts.load(path, model, views=views[:1])
    assert_alike(classifier, ts.load(path, model, views=views), x)
    assert_alike(classifier, ts.load(path, stored_outputs=True), classifier.collect([x]))
    flat = nn.Sequential(nn.Flatten(), nn.Linear(64, 6))
    ts.save(classifier := ts.SetClassifier(flat, rewards.FBeta(1), views=ts.views.images(3)), path)
    assert_alike(classifier, ts.load(path, flat), torch.randn(5, 1, 8, 8))


class Power(scores.Score):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def forward(self, probs):
        return probs**self.power


class Forgetful(nn.Module):
    def calibrate(self, probs, labels):
        self.threshold = probs.median()

    def forward(self, probs):
        return probs >= self.threshold


def test_own_classes_are_asked_for_and_compared(path):
    def parts(power=2, alpha=0.1, activation=nn.ReLU):
        module = nn.Sequential(nn.Linear(4, 5), activation(), nn.Linear(5, 1))
        return {"rule": ts.Conformal(Power(power), alpha), "head": heads.FromFeatures(module, residual=True)}

    rows = telling(1500)
    classifier = ts.SetClassifier(None, **parts(), trainer=QUICK).fit(rows)
    ts.save(classifier, path)
    assert classifier.summary.head_kept
    assert_alike(classifier, ts.load(path, **parts()), rows)
    for given, message in [
        ({}, "own Power in its rule.*rule=…"),
        ({"rule": parts()["rule"]}, "own Sequential in its head.*head=…"),
        (parts(power=3), "rule.score.power was 2 and is now 3"),
        (parts(alpha=0.2), "alpha was 0.1 and is now 0.2"),
        (parts(activation=nn.GELU), "was ReLU and is now GELU"),
    ]:
        with pytest.raises(ValueError, match=message):
            ts.load(path, **given)
        assert not given or not given["rule"]._facts
    ts.save(ts.SetClassifier(None, Forgetful()).calibrate(rows), path)
    with pytest.raises(ValueError, match="not in its state_dict"):
        ts.load(path, rule=Forgetful())


def test_a_function_that_cannot_be_tabulated_is_asked_for(path, monkeypatch):
    monkeypatch.setattr(_block, "_MAX_TABLE", 10)
    for rule in (rewards.Additive(lambda m: 0.1 * m), RULES[15]):
        ts.save(classifier := ts.SetClassifier(None, rule), path)
        with pytest.raises(ValueError, match="own function in its rule"):
            ts.load(path)
        assert_alike(classifier, ts.load(path, rule=rule), honest(9))


def test_a_function_that_is_passed_anyway_must_fit_its_table(path):
    ts.save(ts.SetClassifier(None, rewards.Additive(lambda m: 0.1 * m)).calibrate(honest(9)), path)
    assert callable(ts.load(path, rule=rewards.Additive(lambda m: 0.1 * m)).rule.g)
    with pytest.raises(ValueError, match="another g"):
        ts.load(path, rule=rewards.Additive(lambda m: 0.2 * m))


def test_threads_share_a_classifier():
    classifier, x = with_model(
        network(), head=heads.FromFeatures(nn.Linear(8, 1).requires_grad_(False)), features="2"
    )
    batches = x.split(3)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(classifier.eval(), batches))
    assert all(
        torch.equal(p.uncertainty, classifier(b).uncertainty) for p, b in zip(found, batches, strict=True)
    )


def test_what_is_not_ready_is_not_saved(path):
    for classifier in (
        ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1)),
        ts.SetClassifier(None, rewards.TopK(1), selector=ts.Selector(risk=0.1)),
        ts.SetClassifier(None, rewards.TopK(1), head=heads.Residual()),
    ):
        with pytest.raises(ts.NotCalibratedError):
            ts.save(classifier, path)
    assert not path.exists()


def saved(path):
    ts.save(ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1)).calibrate(honest(50)), path)
    return path.read_bytes()


def test_a_failed_save_leaves_the_earlier_file_and_a_link_is_followed(path, monkeypatch):
    before, link = saved(path), path.with_name("link")
    link.symlink_to(path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda _: 1 / 0)
        saved(path)
    assert path.read_bytes() == before and len(list(path.parent.iterdir())) == 2
    assert saved(link) == path.read_bytes() != before and link.is_symlink()
    with pytest.raises(ValueError, match="folder or a device"):
        saved(path.parent)


def test_bad_files(path):
    whole = saved(path)
    for content, message in [
        (b"", "truncated"),
        (whole[:100], "truncated"),
        (whole[:-1], "truncated"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
        (whole.replace(b'"format_version":"1"', b'"format_version":"2"'), "newer format 2"),
        ((2**40).to_bytes(8, "little") + b"{}", "above the limit"),
        (safetensors.torch.save({"weight": torch.ones(2)}), "not a torchsets predictor"),
        (b"label,score\n1,2\n", "not a torchsets predictor"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            ts.load(path)
    torch.save(nn.Linear(2, 2), path)
    with pytest.raises(ValueError, match="not a torchsets predictor"):
        ts.load(path)


def test_any_changed_byte_is_refused(path):
    whole, pick = saved(path), random.Random(0)
    start = whole.index(b'\\"arguments')
    places = [*range(start, start + 400), *range(8 + int.from_bytes(whole[:8], "little"), len(whole))]
    for place in pick.sample(places, 150):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ pick.randint(1, 255)]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            ts.load(path)


@pytest.mark.parametrize("name", ["conformal", "blocks"])
def test_files_of_format_1_still_open(name):
    """These files are never written again: every later release must read them as they are."""
    rows, file = ts.Outputs.load(STORED / "outputs_v1.npz"), STORED / f"{name}_v1.safetensors"
    classifier = ts.load(file, nn.PReLU(init=1))
    prediction = classifier(rows)
    assert torch.equal(prediction.mask, rows.per_row[f"{name}_mask"])
    assert torch.equal(prediction.accepted, rows.per_row[f"{name}_accepted"])
    torch.testing.assert_close(
        prediction.uncertainty, rows.per_row[f"{name}_uncertainty"], atol=1e-4, rtol=1e-4
    )
    assert prediction.classes == rows.classes == tuple(TAXONOMY.names) and not classifier.drift(rows).drifted
    with safetensors.safe_open(file, "pt") as opened:
        assert "Selector: Selector(" in json.loads(opened.metadata()["description"])["summary"]


def test_a_file_with_fingerprints_units_and_hashed_draws_still_opens():
    rows = ts.Outputs.load(STORED / "fingerprints_v1.npz")
    classifier = ts.load(STORED / "fingerprints_v1.safetensors", nn.PReLU(init=1))
    prediction, before = classifier(rows), classifier.summary
    assert torch.equal(prediction.mask, rows.per_row["mask"])
    assert torch.equal(prediction.accepted, rows.per_row["accepted"])
    assert before.coverage == 0.7 and "a new unit" in before.text
    assert classifier.calibrate(rows).summary.rows == before.rows


@pytest.mark.parametrize("source", ["outputs", pytest.param("images", marks=pytest.mark.slow)])
def test_a_file_with_a_named_model_a_probe_and_allowed_classes_still_opens(source, in_tmp):
    rows, file = ts.Outputs.load(STORED / "probe_v1.npz"), STORED / "probe_v1.safetensors"
    assert (rows.origin.name, rows.origin.size, len(rows.paths)) == ("timm:resnet18.a1_in1k", 32, 60)
    classifier, expected = ts.load(file, stored_outputs=True), rows.per_row["mask"]
    if source == "images":
        try:
            classifier = ts.load(file)
        except ValueError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            pytest.skip("the weights cannot be downloaded")
        datafiles.write_folder(Path("photos"), list("abc"), 60)
        rows = classifier.collect(ts.image_folder("photos", classifier.model))
    assert (classifier(rows).mask != expected).any(1).sum() <= (
        source == "images"
    )  # Rounding, at the threshold.
    assert classifier.allowed == ("a", "b") and classifier.taxonomy.paths == [("a",), ("a", "b"), ("c",)]


@pytest.mark.parametrize("name, rows", [("stages", 64), ("auto", 533)])
def test_a_file_with_stages_or_from_auto_still_opens(name, rows):
    outputs, classifier = (
        ts.Outputs.load(STORED / "stages_v1.npz"),
        ts.load(STORED / f"{name}_v1.safetensors"),
    )
    found, expected = classifier(outputs), outputs.per_row
    same = (found.mask == expected[f"{name}_mask"]).all(1)
    assert (~same).sum() <= 1  # Rounding, at the threshold.
    torch.testing.assert_close(
        found.uncertainty[same], expected[f"{name}_uncertainty"][same], atol=1e-4, rtol=1e-4
    )
    assert "LAC(): mean size" in classifier.summary.text
    assert classifier.calibrate(outputs).summary.rows["rule"] == rows


@pytest.mark.parametrize("name, words", [("triage", "the pool of group 1, group 2"), ("macro", "by weight")])
def test_a_file_with_guarantees_for_parts_still_opens(name, words):
    outputs, classifier = (
        ts.Outputs.load(STORED / "triage_v1.npz"),
        ts.load(STORED / f"{name}_v1.safetensors"),
    )
    for field in ("mask", "accepted"):
        differ = getattr(classifier(outputs), field) != outputs.per_row[f"{name}_{field}"]
        assert differ.view(len(outputs), -1).any(1).sum() <= 2  # Rounding, at the thresholds.
    assert words in classifier.summary.text


def test_files_with_unknown_rows_and_with_a_moving_threshold_still_open():
    rows = ts.Outputs.load(STORED / "triage_v1.npz")
    flagging, online = (ts.load(STORED / f"{name}_v1.safetensors") for name in ("unknown", "online"))
    found = [flagging(rows).unknown.sum(), flagging(rows).mask.sum(), online(rows).mask.sum()]
    assert (
        list(map(int, found)) == pytest.approx([77, 1135, 1464], abs=1) and "22 of 30" in online.summary.text
    )

"""Calibration through the classifier: loaders, temperature, priors, views and a new α."""

import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchsets as ts
from samples import draw, honest, same_state, tagged, telling
from torchsets import config, heads, multilabel, rewards, scores, views

RULES = {
    "plain": lambda: ts.Conformal(scores.APS(), 0.1, delta=0.1),
    "randomised": lambda: ts.Conformal(scores.APS(randomized=True), 0.1),
    "class": lambda: ts.Conformal(scores.LAC(), 0.2, by="class", min_rows=30),
    "cluster": lambda: ts.Conformal(scores.LAC(), 0.2, by="cluster", min_rows=1),
    "group": lambda: ts.Conformal(scores.LAC(), 0.2, by="group"),
    "tuned": lambda: ts.Conformal(ts.Tuned([scores.SAPS(0.1), scores.RAPS(0.1, 1)]), 0.1),
    "weighted": lambda: ts.WeightedConformal(scores.LAC(), 0.1),
    "covariate": lambda: ts.CovariateConformal(scores.LAC(), 0.1, log=True),
    "size": lambda: ts.AverageSize(scores.LAC(), 2),
}


def batches(rows, size=64, **extras):
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        yield rows.logits[part], rows.labels[part], {name: value[part] for name, value in extras.items()}


def lac(model=None, **arguments):
    return ts.SetClassifier(model, ts.Conformal(scores.LAC(), 0.1), progress=False, **arguments)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("units", [{}, {"units": [f"u{row // 2}" for row in range(600)]}])
def test_a_loader_and_its_outputs_calibrate_alike_and_the_state_loads(name, units, device):
    rows = honest(600)
    extras = {"group": torch.randint(3, (600,)), "weight": torch.rand(600), "covariates": torch.rand(600, 2)}
    model = nn.PReLU(init=1).to(device)
    streamed, stored = (ts.SetClassifier(model, RULES[name](), temperature=2) for _ in range(2))
    streamed.calibrate(batches(rows, **extras, **units))
    outputs = stored.collect(batches(rows, **extras, **units))
    stored.calibrate(outputs)
    assert same_state(streamed.state_dict(), stored.state_dict())
    fresh = ts.SetClassifier(model, config.build(config.describe(stored.rule)), temperature=2)
    fresh.load_state_dict(stored.state_dict())
    assert str(fresh.summary) == str(stored.summary) and "Calibrated on" in str(fresh.summary)
    assert torch.equal(fresh.half()(outputs).mask, stored(outputs).mask)


def test_a_lone_rule_keeps_no_batch(monkeypatch):
    monkeypatch.setattr(ts.SetClassifier, "collect", None)
    seen = []

    def loader():
        for _ in range(6):
            assert sum(batch() is not None for batch in seen) <= 2
            rows = honest(20)
            seen.append(weakref.ref(rows.logits))
            yield rows.logits, rows.labels

    assert lac().calibrate(loader()).summary.rows == {"rule": 120}


def test_a_bad_row_of_a_loader_is_named_and_changes_nothing():
    rows = honest(200)
    classifier = lac().calibrate(rows)
    before = classifier.rule.threshold
    rows.logits[130, 2] = math.nan
    for method in (classifier.calibrate, classifier.collect):
        with pytest.raises(ValueError, match="row 130 holds NaN"):
            method(batches(rows))
    with pytest.raises(ValueError, match="got 5 classes, but the first batch has 6"):
        classifier.calibrate([*batches(honest(20, 6)), *batches(honest(20, 5))])
    with pytest.raises(ValueError, match="no labels"):
        classifier.calibrate([rows.logits[:5]])
    assert classifier.rule.threshold == before


def test_a_new_alpha():
    rows, model = honest(400), nn.Identity()
    classifier = lac(model, temperature="fit").fit(rows)
    other = classifier.with_alpha(0.3)
    direct = ts.SetClassifier(model, ts.Conformal(scores.LAC(), 0.3), temperature="fit").fit(rows)
    assert other.model is model and same_state(other.rule.state_dict(), direct.rule.state_dict())
    assert torch.equal(other(rows).mask, direct(rows).mask)
    assert (classifier.summary.coverage, other.summary.coverage) == (0.9, 0.7)
    selective = lac(selector=ts.Selector(accept_rate=0.5)).calibrate(rows).with_alpha(0.3)
    with pytest.raises(ts.NotCalibratedError, match="selector's threshold"):
        selective(rows)
    assert selective.calibrate(rows)(rows).accepted.any()
    with pytest.raises(TypeError, match="keeps no scores"):
        ts.SetClassifier(None, rewards.TopK(1)).with_alpha(0.1)


@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_the_temperature_has_the_least_cross_entropy(kind, device):
    rows = honest(3000)
    logits, priors = 3 * rows.logits.double().to(device), torch.tensor([1.0, 2, 1, 1, 1, 1], device=device)
    logits[:5, 0] = -math.inf  # Masked, also where it is the true class.
    outputs = ts.Outputs(**{kind: logits if kind == "logits" else logits.softmax(1)}, labels=rows.labels)
    classifier = ts.SetClassifier(
        None, rewards.TopK(1), outputs=kind, temperature="fit", priors=priors, model_priors=[1] * 6
    )
    found = classifier.fit(outputs).summary.temperature
    losses = [
        F.cross_entropy(logits / (found * k) + priors.log(), outputs.labels, reduction="none")
        for k in (0.999, 1, 1.001)
    ]
    assert torch.stack(losses).nan_to_num(posinf=0).sum(1).argmin() == 1 and found == pytest.approx(
        3, rel=0.1
    )
    torch.testing.assert_close(classifier(outputs).probs, (logits / found + priors.double().log()).softmax(1))


def test_the_temperature_of_several_labels():
    rows = tagged(3000)
    classifier = ts.SetClassifier(None, multilabel.Hamming(), outputs="multilabel", temperature="fit")
    classifier.fit(ts.Outputs(logits=rows.logits / 2, labels=rows.labels))
    assert classifier.summary.temperature == pytest.approx(0.5, rel=0.05)


def test_flawless_rows_leave_the_temperature_at_one():
    logits = torch.randn(100, 3)
    with pytest.warns(UserWarning, match="it stays 1"):
        assert (
            lac(temperature="fit", trust=["labels"])
            .fit(ts.Outputs(logits=logits, labels=logits.argmax(1)))
            .summary.temperature
            == 1
        )


def test_the_temperature_has_rows_of_its_own():
    rows, classifier = honest(1000), lac(temperature="fit")
    with pytest.raises(ts.NotCalibratedError, match="call fit"):
        classifier.calibrate(rows)
    assert classifier.fit(rows).summary.rows == {"rule": 800, "temperature": 200}
    fitted = classifier.rule.threshold
    assert classifier.calibrate(batches(rows[torch.randperm(1000)])).rule.threshold == fitted
    with pytest.raises(ValueError, match="the temperature was trained on"):
        classifier.calibrate(rows[:500])
    assert classifier.calibrate(honest(300)).summary.rows == {"rule": 300, "temperature": 200}
    with pytest.raises(ts.NotCalibratedError, match="another classifier"):
        ts.SetClassifier(None, classifier.rule)(rows)

    rows, trainer = telling(1250), ts.SeleTrainer(epochs=1)
    everything = lac(
        temperature="fit", head=heads.Residual(), selector=ts.Selector(accept_rate=0.5), trainer=trainer
    )
    shares = {"head": 800, "rule": 200, "selector": 200, "temperature": 50}
    assert everything.fit(rows).summary.rows == shares == everything.calibrate(rows).summary.rows


def test_new_priors():
    def shifted(priors):
        return ts.SetClassifier(
            None, rewards.TopK(1), outputs="probs", priors=priors, model_priors=[50, 25, 25]
        )

    assert shifted([0.2, 0.8, 0])([[0.6, 0.3, 0.1]]).probs[0].tolist() == pytest.approx([0.2, 0.8, 0])
    for call, message in [
        (lambda: shifted([1, 1, 0])([[1, 0, 0], [0, 0, 1]]), "row 1 has all its probability"),
        (lambda: shifted([1, 1, 1])([[0.5, 0.5]]), "got 2 classes, but priors has 3"),
        (lambda: shifted([1, -1, 1]), "priors must not be negative"),
        (lambda: lac(priors=[1, 2]), "give both"),
        (lambda: lac(priors=[1, 2], model_priors=[1, 0]), "above 0"),
        (lambda: lac(temperature="auto"), "a number or 'fit'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_what_a_view_does(device):
    ramp = torch.arange(8.0, device=device).expand(2, 3, 6, 8)
    for view, row in [
        (views.View(), range(8)),
        (views.View(mirror=True), range(7, -1, -1)),
        (views.View(zoom=2), [1.75 + k / 2 for k in range(8)]),
        (views.View(right=0.25), [2, 3, 4, 5, 6, 7, 7, 6]),
    ]:
        assert view(ramp)[1, 2, 3].tolist() == pytest.approx(list(row), abs=1e-5)
    assert views.View(down=0.25)(ramp.mT)[0, 0, 0, 0] == pytest.approx(2, abs=1e-5)
    edge = views.View(sharpen=1)((torch.arange(64, device=device) >= 32).float().expand(1, 1, 64, 64))[
        0, 0, 0
    ]
    assert edge[31] < -0.3 and edge[32] > 1.3 and edge[[0, 63]].tolist() == pytest.approx([0, 1], abs=1e-6)
    for view in views.images(6):
        assert view(ramp.half()).dtype == torch.float16 and view(ramp[:0]).shape == (0, 3, 6, 8)
        assert torch.equal(view({"pixel_values": ramp, "other": 1})["pixel_values"], view(ramp))
    with pytest.raises(TypeError, match=r"float images \[B, C, H, W\], got torch.uint8"):
        views.View()(ramp.byte())


def test_calibration_and_prediction_share_their_views(tmp_path):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 5)), torch.randn(50, 3, 4, 4)
    described = config.build([{"type": "views.View"}, {"type": "views.View", "mirror": True}])
    classifier, other = lac(model, views=described), lac(model, views=views.images(2))
    classifier.collect([(x, draw(model(x).softmax(1)))]).save(tmp_path / "a.npz")
    outputs = ts.Outputs.load(tmp_path / "a.npz")
    torch.testing.assert_close(outputs.logits, (model(x) + model(x.flip(-1))) / 2)
    assert torch.equal(classifier.calibrate(outputs[:40])(x).mask, classifier(outputs).mask)
    with pytest.raises(ValueError, match=r"the outputs have the views .*View\(mirror=True\)"):
        other.calibrate(outputs[:40])
    with pytest.raises(ValueError, match="other settings"):
        other.load_state_dict(classifier.state_dict())
    with pytest.raises(ts.NotCalibratedError, match="another classifier"):
        ts.SetClassifier(model, classifier.rule, views=views.images(2))(x)

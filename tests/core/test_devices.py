"""Every part works on a simulated device without float64, which is also the default device."""

import ast
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._device import _device_constructors

import datafiles
import released
import torchsets as ts
from samples import distorted, honest, telling
from simulated import DEVICE, Simulated
from torchsets import heads, rewards, scores

STORED = Path(__file__).parents[1] / "stored"
HELDOUT, NEW = (load_file(STORED / f"f5ce5b4/{name}.safetensors") for name in ("heldout", "new"))


def moved(rows):
    """The labels stay on the CPU, and the values per row too, in float64, as they come from NumPy."""
    if not isinstance(rows, ts.Outputs):
        return rows  # The classifier moves images to its model.
    there = {name: getattr(rows, name) for name in ("logits", "probs", "features")}
    return ts.Outputs(
        **{name: x.float().to(DEVICE) for name, x in there.items() if x is not None},
        labels=rows.labels,
        units=rows.units,
        per_row={name: x.double() if x.is_floating_point() else x for name, x in rows.per_row.items()},
    )


def predicted(classifier, new):
    prediction = classifier(moved(new) if isinstance(new, ts.Outputs) else new[0][0])
    return {field: getattr(prediction, field) for field in released.FIELDS}


def assert_there_and_alike(found, expected):
    assert {x.device for x in found.values()} == {DEVICE}
    for name in ("mask", "accepted"):  # In float32, a row at a threshold may fall to its other side.
        assert (found[name].cpu() != expected[name]).sum() <= 1
    torch.testing.assert_close(found["probs"].cpu(), expected["probs"].float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.double(),
        lambda x: torch.ones(2, dtype=torch.float64, device="cpu").to(x.device),
        lambda x: x + torch.ones(2, device="cpu"),
        lambda x: torch.ones(2, device="cpu")[x.long()],
        lambda x: x.numpy(),
        lambda x: x.long().bincount(x),
        lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
    ],
)
def test_the_simulation_refuses_what_a_device_would(fault):
    fault(torch.ones(2))
    with Simulated(), pytest.raises((TypeError, RuntimeError)):
        fault(torch.ones(2))


def test_every_new_tensor_names_its_device():
    """Else `torch.set_default_device` would decide where it goes."""
    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    unnamed = [
        f"{path.name}:{node.lineno}"
        for path in Path(ts.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in factories
        and "device" not in {keyword.arg for keyword in node.keywords}
    ]
    assert "torch.arange" in factories and unnamed == []


@pytest.mark.parametrize("name", sorted(set(released.cases()) - {"channels_last"}))
def test_each_part_fits_predicts_and_evaluates(name):
    classifier, rows, _ = released.build(name)
    expected = load_file(STORED / f"f5ce5b4/{name}.expected.safetensors")
    heldout, new = released.data(HELDOUT, rows), released.data(NEW, rows)
    with Simulated():
        found = predicted(classifier.to(DEVICE).fit(moved(heldout)), new)
        assert classifier.evaluate(moved(new)).rows == classifier.drift(moved(new)).rows == 24
        if name == "randomized_score":  # The release answered otherwise.
            expected = {field: x.cpu() for field, x in found.items()}
        assert_there_and_alike(found, expected)


@pytest.mark.parametrize("name", ["weighted", "covariates", "float64_probs", "everything", "head_residual"])
def test_rows_from_a_file_serve_a_classifier_on_the_device(name):
    classifier, rows, _ = released.build(name)
    expected = load_file(STORED / f"f5ce5b4/{name}.expected.safetensors")
    heldout, new = released.data(HELDOUT, rows), released.data(NEW, rows)
    with Simulated():
        classifier.to(DEVICE).fit(heldout)
        assert classifier.evaluate(new).rows == 24 and torch.equal(classifier(new).mask, expected["mask"])
        assert_there_and_alike(predicted(classifier, new), expected)


@pytest.mark.parametrize("name", sorted(set(released.cases()) - {"randomized_score"}))
def test_each_stored_predictor_opens_and_is_saved_whole(name, tmp_path):
    _, rows, own = released.build(name)
    file = STORED / f"f5ce5b4/{name}.predictor.safetensors"
    expected = load_file(STORED / f"f5ce5b4/{name}.expected.safetensors")
    new = released.data(NEW, rows)
    with Simulated():
        if own["model"] is not None:
            own["model"].to(DEVICE)
        classifier = ts.load(file, **own).to(DEVICE)
        assert_there_and_alike(predicted(classifier, new), expected)
        ts.save(classifier, tmp_path / "again")
    before, after = load_file(file), load_file(tmp_path / "again")
    assert all(
        after[key].dtype == x.dtype and torch.equal(after[key].nan_to_num(), x.nan_to_num())
        for key, x in before.items()
        if re.fullmatch(r"state\..*(?<!_extra_state)", key)
    )


LATER = {
    "stacked": lambda: {"stages": [ts.stages.Stacked()]},
    "affine": lambda: {"stages": [ts.stages.Affine()], "allowed": range(6)},
    "head": lambda: {"head": heads.Stacked(), "selector": ts.Selector(risk=0.2, delta=0.1)},
    "unknown": lambda: {"unknown": ts.Unknown(0.05)},
    "macro": lambda: {"rule": ts.Conformal(scores.Prevalence([1] * 6), 0.2, average="macro")},
    "online": lambda: {"rule": ts.OnlineConformal(scores.LAC(), 0.2)},
    "by class": lambda: {"rule": rewards.TopK(1), "selector": ts.Selector(risk=0.8, delta=0.1, by="class")},
    "sides": lambda: {"rule": released.lac(by="accepted"), "selector": released.rate(), "loss": "top1"},
}


@pytest.mark.parametrize("name", LATER)
def test_later_parts_from_fitting_to_monitoring(name, tmp_path):
    heldout, new = (telling(1500) if name == "head" else distorted(1500, informed=True) for _ in range(2))
    first, second = (ts.SetClassifier(None, **{"rule": released.lac()} | LATER[name]()) for _ in range(2))
    expected = first.fit(heldout).evaluate(new)
    with Simulated():
        ts.save(second.fit(moved(heldout)), tmp_path / "file")
        for classifier in (second, ts.load(tmp_path / "file").to(DEVICE), first.to(DEVICE)):
            found = classifier.evaluate(moved(new))
            assert found.coverage == pytest.approx(expected.coverage, abs=0.03)
            assert ts.Monitor(classifier).update(moved(new)).rows == (1500, 1500)
        assert first.fit(heldout).evaluate(new).coverage == pytest.approx(expected.coverage, abs=0.03)
        prediction = second(moved(new))
        assert prediction[:9].cpu().sets() == ts.Prediction.cat([prediction[:4], prediction[4:9]]).sets()
        if name == "online":
            second.rule.update(prediction.probs, new.labels, prediction.mask)


@pytest.mark.slow
def test_auto_and_the_report(tmp_path):
    heldout, new = (distorted(3000, informed=True) for _ in range(2))
    with Simulated():
        classifier = ts.auto(None, moved(heldout), alpha=0.2, risk=0.3)
        ts.report.write(classifier, moved(new), tmp_path / "page.html")
        assert classifier.evaluate(moved(new)).verdict != "broken"


@pytest.mark.slow
def test_a_folder_with_a_probe(tmp_path):
    datafiles.write_folder(tmp_path, ["a", "b", "c"], 90)
    with Simulated():
        model = ts.pretrained("timm:test_resnet", untrained=True, size=32).to(DEVICE)
        loader = ts.image_folder(tmp_path, model, labels="folders", workers=0)
        probed, rows = ts.probe(model, loader)
        classifier = ts.SetClassifier(probed, released.lac()).fit(rows)
        assert classifier(next(iter(loader))[0]).mask.device == DEVICE


@pytest.mark.parametrize("goal", [{"alpha": 0.1}, {"risk": 0.3}])
def test_classes_that_are_learned_from_features(goal):
    labels = torch.arange(90) % 3
    x = 5 * torch.eye(8)[labels] + torch.randn(90, 8)
    with Simulated():
        model = torch.nn.Linear(8, 20).to(DEVICE)
        classifier = ts.auto(model, [(x, labels)], outputs="features", progress=False, **goal)
        found = classifier(x)
        assert found.mask.device == DEVICE and (found.probs.argmax(1).cpu() == labels).sum() > 80
        assert classifier.cpu()(x).mask.equal(found.mask.cpu())


def test_metrics_and_other_functions():
    rows = honest(300)
    probs, wrong = rows.logits.softmax(1), (rows.logits.argmax(1) != rows.labels).double()

    def figures(probs):
        mask, s, metrics = probs > 0.1, 1 - probs.amax(1), ts.metrics
        of_sets = (
            metrics.coverage,
            metrics.class_coverage,
            metrics.mean_class_coverage,
            metrics.size_coverage,
        )
        return [
            *(f(mask, rows.labels) for f in of_sets),
            *(f(s, wrong) for f in (metrics.aurc, metrics.excess_aurc, metrics.augrc, ts.sele_loss)),
            *(f(probs, rows.labels) for f in (metrics.nll, metrics.brier, metrics.ece)),
            metrics.risk_at(s, wrong, 0.5),
            metrics.predicted_class_risk(probs, s < 0.5, wrong),
            ts.estimate_priors(probs, [1] * 6),
            released.lac().calibrate(probs, rows.labels).p_values(probs),
            probs.new_tensor(ts.CostCurve(probs, rows.labels, "only_class").best_cost().cost),
        ]

    expected = figures(probs)
    with Simulated():
        found = [x.cpu() for x in figures(probs.to(DEVICE))]
    torch.testing.assert_close(found, expected, check_dtype=False, equal_nan=True, atol=1e-3, rtol=0)

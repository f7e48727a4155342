"""What release f5ce5b4 stored opens whole, and answers as it did."""

import ast
import inspect
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file

import released
import torchsets as ts

FOLDER = Path(__file__).parents[1] / "stored/f5ce5b4"
NAMES = sorted(path.name.split(".")[0] for path in FOLDER.glob("*.predictor.safetensors"))
HELDOUT, NEW = (load_file(FOLDER / f"{name}.safetensors") for name in ("heldout", "new"))


def stored_state(name):
    tensors = load_file(FOLDER / f"{name}.expected.safetensors")
    return {key.removeprefix("state."): x for key, x in tensors.items() if key.startswith("state.")}


def assert_as_released(classifier, name, rows):
    with safetensors.safe_open(FOLDER / f"{name}.expected.safetensors", "pt") as file:
        expected = {field: file.get_tensor(field) for field in released.FIELDS}
        *figures, temperature = ast.literal_eval(file.metadata()["summary"])
    summary = classifier.summary
    assert [summary.rows, summary.coverage, summary.risk, summary.head_kept] == figures
    assert summary.temperature == pytest.approx(temperature)
    found = released.predict(classifier, NEW, rows)
    if name == "randomized_score":  # That release drew by a row's place, which could void the guarantee.
        found, expected = found["probs"], expected["probs"]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_every_part_is_stored():
    parts = {
        getattr(module, name)
        for module in (ts, ts.rewards, ts.multilabel, ts.scores, ts.stages, ts.heads, ts.views)
        for name in module.__all__
    }
    parts = {kind for kind in parts if inspect.isclass(kind) and issubclass(kind, torch.nn.Module)}
    later = [
        ts.load(FOLDER.parent / f"{name}_v1.safetensors")
        for name in ("stages", "macro", "unknown", "online", "coarse", "full")
    ]
    built = [released.build(name)[0] for name in NAMES] + later
    stored = {type(module) for c in built for module in (*c.modules(), *(c.views or ()))}
    assert {kind for kind in parts - stored if not inspect.isabstract(kind)} == set()


@pytest.mark.parametrize("name", NAMES)
def test_the_predictor_opens_and_can_be_saved_again(name, tmp_path):
    _, rows, own = released.build(name)
    ts.save(classifier := ts.load(FOLDER / f"{name}.predictor.safetensors", **own), tmp_path / "again")
    assert_as_released(classifier, name, rows)
    assert classifier.drift(released.data(NEW, rows)).rows == 24
    assert_as_released(ts.load(tmp_path / "again", **released.build(name)[2]), name, rows)


@pytest.mark.parametrize("name", NAMES)
def test_the_state_dict_loads(name):
    classifier, rows, _ = released.build(name)
    classifier.load_state_dict(stored_state(name))
    assert_as_released(classifier, name, rows)


def test_a_selector_that_was_stored_out_of_date_stays_so():
    other_rule = {key: x for key, x in stored_state("units").items() if key.startswith("rule.")}
    classifier = ts.SetClassifier(None, released.lac(), selector=released.rate())
    classifier.load_state_dict(stored_state("lac") | other_rule)
    shared = ts.SetClassifier(None, classifier.rule, selector=classifier.selector)
    with pytest.raises(ts.NotCalibratedError, match="selector's threshold"):
        shared(NEW["logits"])


def test_a_stored_head_still_knows_its_rows():
    classifier = ts.load(FOLDER / "everything.predictor.safetensors")
    rows = released.data(HELDOUT, "logits")
    assert classifier.calibrate(rows).summary.rows["rule"] == 48
    with pytest.raises(ValueError, match="was trained on"):
        classifier.calibrate(rows[:200])


def test_copies_trust_and_a_rewards_largest_loss_are_kept():
    folder = Path(__file__).parents[1] / "stored"
    rows, classifier = ts.Outputs.load(folder / "copies_v1.npz"), ts.load(folder / "checks_v1.safetensors")
    assert torch.equal(rows.copies, torch.arange(300) % 290)
    assert (classifier.summary.copies, classifier.trust, classifier.summary.risk) == (10, ("units",), 0.8)
    assert classifier.selector.largest_loss == pytest.approx(3, rel=1e-4)
    (promise,) = classifier.evaluate(rows).promises
    assert promise["measured"] == pytest.approx(124 / 290) and "seem to have calibrated" in promise["why"]


def test_the_form_of_the_scores_is_kept():
    rows, classifier = (
        ts.Outputs.load(FOLDER.parent / "lists_v1.npz"),
        ts.load(FOLDER.parent / "lists_v1.safetensors"),
    )
    assert rows.form == "top 2" and classifier(rows).mask.sum() == 70
    with pytest.raises(ValueError, match="calibrated on the top 2"):
        classifier(ts.Outputs(probs=rows.probs))

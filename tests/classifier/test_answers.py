"""Answers by cost and in a tree, from `auto` to the figures, the files and the monitor."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch

import torchsets as ts
from samples import related
from torchsets import rewards, scores

TREE = ts.Taxonomy.from_paths(f"g{k // 3}/c{k}" for k in range(12))
COSTS = torch.where(TREE.blocks[:, None] == TREE.blocks, 1.0, 5.0).fill_diagonal_(0)
COSTS[0] = COSTS[0] * 3 + 0.25  # Missing one class is worse, and even finding it costs something.
STORED = Path(__file__).parents[1] / "stored"


def rows_of(count, sureness=2):
    probs, labels = related(TREE, count, sureness)
    return ts.Outputs(logits=probs.clamp(min=1e-30).log(), labels=labels, classes=TREE.names)


def test_costs_and_reviews_against_loops():
    classifier, rows = ts.SetClassifier(None, rewards.CostMatrix(COSTS), review_cost=0.8), rows_of(400, 1)
    expected, answer = (rows.logits.softmax(1) @ COSTS).min(1)
    reviewed, paid = expected > 0.8, COSTS[rows.labels, answer]
    names = [None if x else TREE.names[y] for x, y in zip(reviewed, answer, strict=True)]
    assert classifier.answers(classifier(rows)) == names and 0.1 < reviewed.float().mean() < 0.9
    found = classifier.evaluate(rows)
    assert found.mean_cost == pytest.approx(float(paid.masked_fill(reviewed, 0.8).mean()))
    assert found.mean_cost_interval[0] < found.mean_cost < found.mean_cost_interval[1]
    assert found.top_class_cost == pytest.approx(float(COSTS[rows.labels, rows.logits.argmax(1)].mean()))
    totals = Counter()
    for name, label, cost in zip(names, rows.labels.tolist(), paid.tolist(), strict=True):
        totals[TREE.names[label], name] += cost / 400 * (name not in (None, TREE.names[label]))
    listed = [(x["cost"], totals[x["true"], x["answer"]]) for x in found.costliest_confusions]
    assert listed == [pytest.approx((x, x)) for _, x in totals.most_common(10)]


@pytest.mark.parametrize(
    "reward",
    [rewards.Linear(0.1), rewards.FBeta(1), rewards.Composite(TREE, 0.05, 0.2), rewards.Node(TREE)],
    ids=lambda x: type(x).__name__,
)
def test_auto_earns_more_than_the_raw_probabilities(reward):
    classifier, rows = ts.auto(None, rows_of(400, 4), reward=reward), rows_of(4000, 4)
    found, raw = classifier.evaluate(rows), ts.SetClassifier(None, reward).evaluate(rows)
    assert found.mean_reward == pytest.approx(float(reward.reward(classifier(rows).mask, rows.labels).mean()))
    assert found.mean_reward > raw.mean_reward > found.top_class_reward == raw.top_class_reward
    assert "the predicted classes" in ts.Monitor(classifier).summary


def test_a_set_of_all_classes_does_not_pay_for_wrong_answers():
    classifier, rows = ts.auto(None, rows_of(2000), reward=rewards.Reject(0.7), risk=0.05), rows_of(6000)
    prediction = classifier(rows)
    assert prediction.mask.all(1).any() and (prediction.mask.sum(1)[prediction.accepted] == 1).all()
    assert 0.02 < classifier.evaluate(rows).risk < 0.06


def test_a_risk_is_certified_for_the_answers_that_review_leaves():
    reward, rows = rewards.CostMatrix(COSTS), rows_of(6000)
    classifier = ts.auto(
        None, rows_of(2500), reward=reward, review_cost=1, risk=0.1, unknown=ts.Unknown(0.05)
    )
    prediction, found = classifier(rows), classifier.evaluate(rows)
    assert not (
        prediction.accepted & (((prediction.probs @ COSTS).amin(1) > 1.0001) | prediction.unknown)
    ).any()
    wrong = ~prediction.mask[range(6000), rows.labels][prediction.accepted]
    assert found.risk == pytest.approx(float(wrong.float().mean())) and 0.05 < found.risk < 0.11
    assert [x.name for x in classifier.guarantees] == ["flagged as unknown", "risk of the accepted"]
    assert ts.auto(None, rows_of(900), reward=reward, risk=0.1).evaluate(rows).mean_cost is None


def test_shortlists_cover_the_rows_without_an_answer():
    pool, coverages = rows_of(6000, 1), []
    classifier = ts.SetClassifier(
        None, rewards.TopK(1), review_cost=0.3, shortlist=ts.Conformal(scores.LAC(), 0.2), trust=["copies"]
    )
    for own in torch.arange(3000).split(100):
        found = classifier.calibrate(pool[own])(pool[3000:])
        assert (found.mask.sum(1)[found.accepted] == 1).all()
        coverages.append(found.mask[range(3000), pool.labels[3000:]][~found.accepted].float().mean())
    assert 0.77 < torch.stack(coverages).mean() < 0.86


@pytest.mark.filterwarnings("ignore::torchsets._core.errors.TooFewRowsWarning")
def test_a_shortlist_without_rejected_rows_holds_all_classes():
    classifier = ts.SetClassifier(
        None, rewards.TopK(1), review_cost=0.8, shortlist=ts.Conformal(scores.LAC(), 0.2)
    )
    rows = rows_of(100, 1)
    classifier.calibrate(rows[rows.logits.amax(1) > math.log(0.3)])
    assert classifier(torch.zeros(1, 12)).mask.all()


def test_a_tree_is_evaluated_saved_exported_and_monitored(tmp_path):
    classifier, rows = (
        ts.auto(None, rows_of(4000), reward=rewards.Node(TREE), risk=0.05, alpha=0.1),
        rows_of(5000),
    )
    prediction, found = classifier(rows), classifier.evaluate(rows)
    names = classifier.answers(prediction)
    truths = [TREE.paths[label] for label in rows.labels.tolist()]
    for level, letter in zip(found.levels, "cg", strict=True):
        own = [
            name not in truth for name, truth in zip(names, truths, strict=True) if name and name[0] == letter
        ]
        assert (level["rows"], level["wrong"]) == (len(own), sum(own))
    assert [x["name"] for x in found.promises] == [
        *("risk of the accepted", "risk of the class answers", "coverage of the rejected")
    ]
    assert found.verdict != "broken" and found.promises[1]["measured"] == pytest.approx(
        found.levels[0]["risk"]
    )

    ts.save(classifier, tmp_path / "p")
    loaded = ts.load(tmp_path / "p")
    exported = torch.export.export(loaded, (rows.logits[:9],), dynamic_shapes=({0: torch.export.Dim("b")},))
    assert loaded.answers(exported.module()(rows.logits)) == names
    assert loaded.summary.text == classifier.summary.text

    assert not ts.Monitor(loaded).update(rows).alarm and "the acceptance" in ts.Monitor(loaded).summary
    swapped = torch.where(
        prediction.accepted & (torch.rand(5000) < 0.1),
        rows.labels // 3 * 3 + (rows.labels + 1) % 3,
        rows.labels,
    )
    monitor = ts.Monitor(loaded).update(prediction, swapped)
    assert monitor.alarm and "wrong class answers" in monitor.summary.lower()


def test_stored_predictors_answer_as_they_did():
    expected = json.loads((STORED / "answers_v1.json").read_text())
    for name in ("coarse", "review"):
        classifier = ts.load(STORED / f"{name}_v1.safetensors")
        prediction = classifier(expected["logits"])
        assert [classifier.answers(prediction), prediction.sets()] == expected[name]


def test_another_review_cost_voids_the_certificate():
    parts = {"selector": ts.Selector(risk=0.2), "loss": "miss"}
    ts.SetClassifier(None, rewards.CostMatrix(COSTS), review_cost=1, **parts).calibrate(rows_of(600))
    with pytest.raises(ts.NotCalibratedError, match="review_cost"):
        ts.SetClassifier(None, rewards.CostMatrix(COSTS), review_cost=2, **parts)(rows_of(5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"review_cost": 1, "risk": 0.1}, "review_cost needs a reward"),
        ({"reward": rewards.TopK(1), "alpha": 0.1}, "add a risk or a review cost"),
        ({"reward": rewards.TopK(1), "review_cost": -1}, "review_cost"),
        ({"reward": COSTS}, "reward must be one of"),
    ],
)
def test_bad_targets(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.auto(None, rows_of(50), **arguments)


def test_the_commands(in_tmp, run, refused):
    rows_of(1500).save("a.npz")
    rows_of(800).save("b.npz")
    Path("tree.txt").write_text("\n".join("/".join(path) for path in TREE.paths))
    Path("costs.csv").write_text("true,answer,cost\ng0,*,5\ng0,g0,1\n")
    run("fit a.npz --classes tree.txt --risk 0.1 --coarse -o tree")
    lines = [json.loads(line) for line in run("predict tree b.npz").splitlines()]
    assert {x["answer"] and x["answer"][0] for x in lines} == {None, "c", "g"}
    assert all((x["answer"] is None) != x["accepted"] for x in lines)
    text = run("evaluate tree b.npz --report r.html")
    for words in ("The answers by level", "With another risk", "with a class, and", "A row earns"):
        assert words in text and words in Path("r.html").read_text()

    run("fit a.npz --classes tree.txt --costs costs.csv --review-cost 0.5 -o cheap")
    found = json.loads(run("evaluate cheap b.npz --json"))
    assert found["mean_cost"] < min(0.5, found["top_class_cost"])
    (now,) = (line.split() for line in run("evaluate cheap b.npz").splitlines() if "(now)" in line)
    assert float(now[-1]) == pytest.approx(found["mean_cost"], abs=1e-3)
    refused("fit a.npz --risk 0.1 --coarse -o p", "--coarse needs --risk, and a tree")
    refused("fit a.npz --costs costs.csv -o p", "g0")
    refused("fit a.npz --classes tree.txt --costs costs.csv -o costs.csv", "costs.csv")

"""One call that chooses."""

import pytest
import torch
from torch import nn

import torchsets as ts
from samples import distorted, honest, tagged, telling, votes
from torchsets import rewards, scores, stages


def auto(rows, model=None, **options):
    return ts.auto(model, rows, progress=False, **options)


def test_sets_get_smaller_and_the_summary_has_each_figure():
    rows, new = distorted(4000, informed=True), distorted(8000, informed=True)
    classifier = auto(rows, alpha=0.1)
    plain = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1)).calibrate(rows)
    assert classifier.evaluate(new).mean_size < 0.7 * plain.evaluate(new).mean_size
    summary = classifier.summary
    assert summary.rows == {"choice": 2100, "stage": 2100, "rule": 1900} and summary.coverage == 0.9
    lines = [line for line in summary.text.splitlines() if "mean size" in line]
    assert len(lines) == 5 and [line.split(":")[0] for line in lines if "chosen" in line] == [
        "  Stacked(), LAC()"
    ]


def test_a_head_is_chosen_where_only_the_errors_can_be_told():
    rows, new = telling(8000), telling(8000)
    classifier = auto(rows, risk=0.3)
    plain = ts.SetClassifier(None, rewards.TopK(1), selector=ts.Selector(risk=0.3, delta=0.05)).fit(rows)
    assert classifier.summary.head_kept and classifier.summary.risk == 0.3
    found = classifier.evaluate(new)
    assert found.accept_rate > plain.evaluate(new).accept_rate + 0.2 and found.risk < 0.31


def test_right_probabilities_are_left_alone_and_the_rows_that_showed_it_stay_apart():
    rows = honest(3000)
    classifier = auto(rows, alpha=0.1)
    assert classifier.stages is None and classifier.summary.rows == {"choice": 1400, "rule": 1600}
    assert (
        classifier.calibrate(rows).summary.rows["rule"] == classifier.fit(rows).summary.rows["rule"] == 1600
    )
    with pytest.raises(ValueError, match="trained on"):
        classifier.calibrate(ts.Outputs(logits=rows.logits[5:], labels=rows.labels[5:]))
    assert classifier.calibrate(honest(500)).summary.rows["rule"] == 500


@pytest.mark.parametrize("target", [{"alpha": 0.1}, {"risk": 0.3}])
def test_few_rows_give_the_plain_classifier(target):
    rows = distorted(600)
    if "alpha" in target:
        plain = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1))
    else:
        plain = ts.SetClassifier(None, rewards.TopK(1), selector=ts.Selector(risk=0.3, delta=0.05))
    classifier = auto(rows, **target)
    found, expected = classifier(rows), plain.calibrate(rows)(rows)
    assert torch.equal(found.mask, expected.mask) and torch.equal(found.accepted, expected.accepted)
    assert "Nothing was learned" in classifier.summary.text


def test_the_labels_that_set_the_threshold_change_nothing_that_is_learned(monkeypatch):
    """So the threshold's rows and a new one are exchangeable, whatever was chosen."""
    monkeypatch.setattr(
        "torchsets.classifier._auto.deal", lambda order, units, weights, seed: {"choice": torch.arange(1400)}
    )
    rows = distorted(3000)
    other = ts.Outputs(
        logits=rows.logits, labels=torch.cat([rows.labels[:1400], rows.logits[1400:].argmax(1)])
    )
    one, two = auto(rows, alpha=0.1), auto(other, alpha=0.1)
    assert one.stages and torch.equal(one(rows).probs, two(rows).probs)
    true = one(rows).probs[1400:].gather(1, rows.labels[1400:, None])[:, 0]
    assert one.rule.threshold == true.kthvalue(160).values < two.rule.threshold


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is at chance")
@pytest.mark.parametrize("count, runs", [(100, 150), (700, 25)])
def test_choosing_costs_no_coverage(count, runs):
    """benchmarks/choosing.py has more sizes and runs."""
    new = distorted(6000, informed=True)
    found = [auto(distorted(count, informed=True), alpha=0.3, seed=run).evaluate(new) for run in range(runs)]
    assert ("stage" in found[0].summary.rows) == (count > 100)
    error = (0.21 / (runs * found[0].summary.rows["rule"]) + 0.21 / len(new)) ** 0.5
    assert sum(one.coverage for one in found) / runs == pytest.approx(0.7, abs=3 * error)


def test_both_targets_save_load_and_fit_again(in_tmp):
    rows = telling(5000)
    classifier = auto(rows, alpha=0.1, risk=0.3, delta=0.1)
    summary = classifier.summary
    assert (summary.coverage, summary.risk, summary.head_kept) == (
        0.9,
        0.3,
        True,
    ) and classifier.rule.by == "accepted"
    assert summary.rows["choice"] + summary.rows["rule"] + summary.rows["selector"] == 5000
    ts.save(classifier, "p")
    loaded = ts.load("p")
    assert torch.equal(loaded(rows).accepted, classifier(rows).accepted)
    assert loaded.calibrate(rows).summary == summary
    table = ts.config.describe(classifier) | {"loss": "top1"}
    fresh = ts.config.build(table, model=None)
    fresh.load_state_dict(classifier.state_dict())
    assert fresh.summary == summary and classifier.fit(telling(3000)).summary.rows["rule"] > 900


def test_a_model_a_loader_units_and_allowed_classes(device):
    rows = distorted(3000, informed=True)
    model = nn.Sequential(nn.Linear(12, 7, bias=False)).to(device)
    model[0].weight.data, model.last_layer = torch.eye(7, 12, device=device), "0"
    x, twice = torch.cat([rows.logits, rows.features], 1), torch.arange(6000) % 3000
    loader = [(x[part], rows.labels[part], {"units": part}) for part in twice.split(1000)]
    classifier = auto(loader, model, alpha=0.1, allowed=range(6))
    assert classifier.features == "0" and classifier.summary.rows == {
        "choice": 2800,
        "stage": 2800,
        "rule": 1600,
    }
    assert not classifier(x).mask[:, 6].any() and classifier.calibrate(loader).summary.rows["rule"] == 1600


def test_the_rows_of_a_probe_are_left_out_also_later():
    x = torch.randn(8000, 4)
    labels = (x[:, 0] * x[:, 1] + 0.3 * torch.randn(8000) > 0).long()
    model, rows = ts.probe(nn.Sequential(nn.Linear(4, 9)), [(x, labels)], layer="0", progress=False)
    classifier = auto(rows, model, alpha=0.1)
    assert classifier.summary.rows == {"probe": 5600, "choice": 980, "stage": 980, "rule": 1420}
    assert classifier.calibrate(rows).summary.rows["rule"] == 1420
    by_hand = ts.SetClassifier(model, ts.Conformal(scores.LAC(), 0.1), stages=[stages.Affine()]).fit(rows)
    assert by_hand.calibrate(rows).summary.rows["rule"] == 480


def test_probabilities_with_ties_and_zeros():
    probs = votes(3000)
    rows = ts.Outputs(probs=probs, labels=(probs**2).multinomial(1)[:, 0])
    assert auto(rows, alpha=0.1).evaluate(rows).coverage > 0.88


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "give alpha"),
        ({"alpha": 1}, "alpha must"),
        ({"risk": 0.1, "delta": 0}, "delta must"),
        ({"alpha": 0.1, "temperature": 2}, "auto takes no temperature"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_runs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        auto(None, nn.Identity(), **options)


def test_rows_without_one_true_class_are_refused():
    with pytest.raises(ValueError, match="one true class a row"):
        auto(tagged(100), alpha=0.1)
    with pytest.raises(ValueError, match="no labels"):
        auto(ts.Outputs(logits=torch.randn(10, 3)), alpha=0.1)


def test_the_command_line(run, refused, in_tmp):
    rows = distorted(3000, informed=True)
    rows.save("rows.npz")
    assert "Stacked(), LAC(): mean size" in run("fit rows.npz --auto -o p --set seed=3")
    assert torch.equal(ts.load("p")(rows).mask, auto(rows, alpha=0.1, seed=3)(rows).mask)
    assert "cross-entropy of the model" in run("evaluate p rows.npz")
    assert "with 90% confidence" in run("fit rows.npz --auto --risk 0.3 --delta 0.1 -o p")
    refused("fit rows.npz --auto --set temperature=2 -o p", "--auto takes no setting temperature")
    refused("fit rows.npz --auto --delta 0.1 -o p", "--delta is for --risk")
    assert "Stage: Affine()" in run("""fit rows.npz --set 'stages=[{type="stages.Affine"}]' -o p""")


@pytest.mark.slow
@pytest.mark.parametrize("network", ["densenet", "wideresnet"])
def test_gains_on_strong_networks(data, network):
    both = ts.Outputs.load(data / f"cifar100_{network}.npz")
    rows, new = (
        ts.Outputs(logits=z, labels=y)
        for z, y in zip(both.logits.split(5000), both.labels.split(5000), strict=True)
    )

    def size(classifier):
        probs = classifier.fit(rows)(new).probs
        return float(ts.Conformal(scores.LAC(), 0.1).calibrate(probs, new.labels)(probs).sum())

    stacked = ts.SetClassifier(None, rewards.TopK(1), stages=[stages.Stacked()])
    assert size(stacked) < 0.96 * size(ts.SetClassifier(None, rewards.TopK(1), temperature="fit"))
    found = (
        ts.SetClassifier(None, rewards.TopK(1), head=ts.heads.Stacked(), progress=False)
        .fit(rows)
        .evaluate(new)
    )
    assert found.summary.head_kept and found.aurc < 0.96 * found.baseline_aurc

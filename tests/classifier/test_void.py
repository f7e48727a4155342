"""Ways in which a guarantee could go void without a word."""

import copy

import pytest
import torch
from torch import nn

import torchsets as ts
from samples import draw, honest, telling
from torchsets import heads, rewards, scores
from torchsets._parts.part import title

QUICK = ts.SeleTrainer(epochs=2, weight_decay=0.1, progress=False)


def conformal(model=None, alpha=0.1, **more):
    return ts.SetClassifier(model, ts.Conformal(scores.LAC(), alpha), progress=False, **more)


def careful(head, model=None, **more):
    selector = ts.Selector(accept_rate=0.5)
    return ts.SetClassifier(model, rewards.TopK(1), head=head, selector=selector, trainer=QUICK, **more)


def network(width=5):
    model, x = nn.Linear(width, 4), 3 * torch.randn(400, width)
    return model, x, [(x, draw(model(x).softmax(1)))]


def assert_refused(classifier, x, cause, tmp_path):
    """By every way in, also of a copy, and the summary agrees."""
    for one in (classifier, copy.deepcopy(classifier)):
        for call in (one, one.evaluate, one.drift, lambda _, one=one: ts.save(one, tmp_path / "file")):
            with pytest.raises(ts.NotCalibratedError, match=f"{cause}.*calibrate"):
                call(x)
        assert "Out of date, so nothing is promised" in one.summary.text


@pytest.mark.parametrize(
    "upstream",
    [{"temperature": 0.3}, {"temperature": "fit"}, {"priors": range(1, 7), "model_priors": [1] * 6}],
)
def test_a_rule_that_is_calibrated_behind_the_classifiers_back(upstream, tmp_path):
    rows = honest(1000)
    classifier = conformal(**upstream).fit(rows)
    classifier.rule.calibrate(rows.logits.softmax(1), rows.labels)
    assert_refused(classifier, rows, "set directly.*temperature", tmp_path)
    assert classifier.summary.coverage is None
    assert classifier.calibrate(honest(2000)).evaluate(honest(9000)).coverage == pytest.approx(0.9, abs=0.03)


def test_a_selector_that_is_calibrated_without_the_head(tmp_path):
    rows = honest(300)
    classifier = careful(heads.MaxLogit()).calibrate(rows)
    classifier.selector.calibrate(1 - rows.logits.softmax(1).amax(1), torch.zeros(300))
    assert_refused(classifier, rows, "set directly.*head", tmp_path)


def test_a_rule_that_was_calibrated_before_it_was_wrapped():
    rows = honest(300)
    rule = ts.Conformal(scores.LAC(), 0.1).calibrate(rows.logits.softmax(1), rows.labels)
    plain, scaled = ts.SetClassifier(None, rule), ts.SetClassifier(None, rule, temperature=0.3)
    assert plain.evaluate(rows).summary.coverage == 0.9
    with pytest.raises(ts.NotCalibratedError, match="set directly.*--trust threshold"):
        scaled(rows)
    scaled.trust = ["threshold"]
    assert scaled.evaluate(rows).summary.coverage is None


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(3),
    "through .data": lambda layer: layer.weight.data.mul_(3),
    "through NumPy": lambda layer: layer.weight.detach().numpy().fill(0.5),
    "new .data": lambda layer: setattr(layer.weight, "data", 3 * layer.weight.data),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(3 * layer.weight, False)),
    "load_state_dict": lambda layer: layer.load_state_dict({k: 3 * x for k, x in layer.state_dict().items()}),
    "rounded": lambda layer: layer.half().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_head_that_changes(change, tmp_path):
    rows, layer = telling(300), nn.Linear(4, 1).requires_grad_(False)
    classifier = careful(heads.FromFeatures(layer)).calibrate(rows)
    classifier(rows)
    CHANGES[change](layer)
    assert_refused(classifier, rows, "head's weights changed", tmp_path)
    assert classifier.calibrate(rows).evaluate(rows).accept_rate == 0.5


def test_a_users_score_whose_setting_changes():
    class Power(nn.Module):
        def __init__(self, power):
            super().__init__()
            self.power, self.calls = power, 0

        def forward(self, probs):
            self.calls += 1
            return probs**self.power

    rows = honest(100)
    classifier = ts.SetClassifier(None, ts.Conformal(Power(1), 0.1)).calibrate(rows)
    assert classifier.evaluate(rows).summary.coverage == 0.9
    classifier.rule.score.power = 3
    with pytest.raises(ts.NotCalibratedError, match="rule's attributes changed"):
        classifier(rows)


@pytest.mark.parametrize("width", [5, 3000])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes(change, width):
    model, x, loader = network(width)
    classifier = conformal(model, selector=ts.Selector(risk=0.4, delta=0.1)).calibrate(loader)
    classifier(x)
    CHANGES[change](model)
    for _ in range(2):
        with pytest.raises(ts.NotCalibratedError, match="model's weights changed.*--trust model"):
            classifier(x)
    assert (classifier.summary.coverage, classifier.summary.risk) == (None, None)
    assert classifier.calibrate(loader).evaluate(loader).summary.coverage == 0.9


def test_a_model_that_is_replaced_or_whose_statistics_move():
    model, x, loader = network()
    classifier = conformal(nn.Sequential(model, nn.BatchNorm1d(4))).calibrate(loader)
    for change in (lambda: classifier.model.train()(x), lambda: setattr(classifier, "model", model)):
        change()
        with pytest.raises(ts.NotCalibratedError, match="model's weights changed"):
            classifier(x)
        classifier.calibrate(loader)


def test_what_changes_no_value_keeps_the_promise():
    model, x, loader = network()
    classifier = conformal(model).calibrate(loader)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model.weight.detach().mul_(2).div_(2)
    classifier.double()(x.double())
    classifier.model = nn.DataParallel(copy.deepcopy(model.float()))
    assert classifier.evaluate(loader).summary.coverage == 0.9


def altered(rows, change, which=slice(None)):
    return ts.Outputs(
        logits=change(rows.logits[which]), features=change(rows.features[which]), labels=rows.labels[which]
    )


AGAIN = {
    "float16": lambda rows: altered(rows, torch.Tensor.half),
    "bfloat16": lambda rows: altered(rows, torch.Tensor.bfloat16),
    "noise": lambda rows: altered(rows, lambda x: x + 1e-3 * torch.randn_like(x)),
    "more noise": lambda rows: altered(rows, lambda x: x + 0.05 * torch.randn_like(x)),
    "a few dropped": lambda rows: altered(rows, torch.clone, slice(5, None)),
    "a few dropped, in float16": lambda rows: altered(rows, torch.Tensor.half, slice(5, None)),
    "a tenth, in bfloat16": lambda rows: altered(rows, torch.Tensor.bfloat16, slice(0, None, 10)),
}


@pytest.mark.parametrize("classes", [3, 100])
@pytest.mark.parametrize("again", AGAIN)
def test_the_heads_rows_never_set_a_threshold(again, classes):
    rows = telling(1000, classes)
    classifier = careful(heads.Linear(), progress=False).fit(rows)
    try:
        classifier.calibrate(AGAIN[again](rows))
    except ValueError as error:
        assert "that the head was trained on" in str(error)
    assert classifier.summary.rows == {"head": 800, "selector": 200}


@pytest.mark.parametrize("classes", [2, 100])
def test_new_rows_are_not_taken_for_the_heads(classes):
    classifier = careful(heads.Linear(), progress=False).fit(telling(1000, classes))
    for size in [20, 300, 1000, 4000] * 3:
        assert classifier.calibrate(telling(size, classes)).summary.rows["selector"] == size


def bursts(units):
    """One unit in five is hard, and has eight rows where the others have one."""
    hard = torch.arange(units) % 5 == 0
    unit = torch.arange(units).repeat_interleave(torch.where(hard, 8, 1))
    logits, labels = torch.randn(len(unit), 6), torch.randint(6, (units,))[unit]
    logits[torch.arange(len(unit)), labels] += torch.where(hard[unit], 0, 4)
    return ts.Outputs(logits=logits, labels=labels, units=unit)


def test_units_of_unequal_size_are_promised_and_measured_by_unit(tmp_path):
    classifier, test = conformal().calibrate(bursts(4000)), bursts(5000)
    assert "for a random row of a new unit" in classifier.summary.text
    hits = classifier(test).mask.gather(1, test.labels[:, None])[:, 0].double()
    by_unit = (test.units.bincount(hits) / test.units.bincount()).mean()
    assert hits.mean() < 0.75 and by_unit == pytest.approx(0.9, abs=0.02)
    ts.save(classifier, tmp_path / "file")
    evaluation = ts.load(tmp_path / "file").evaluate(test)
    assert evaluation.coverage == pytest.approx(by_unit) and "each of their 5000 units" in repr(evaluation)
    ts.report.write(classifier, test, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert f"{by_unit:.2%}" in page and "random row of a new unit" in page and evaluation.verdict == "kept"


def test_a_certificate_says_that_it_ignores_the_rules_weights():
    rule = ts.WeightedConformal(scores.LAC(), 0.1, class_weights=range(1, 7))
    classifier = ts.SetClassifier(None, rule, selector=ts.Selector(risk=0.2, delta=0.1))
    assert "ignores the rule's weights" in classifier.calibrate(honest(1000)).summary.text


RANDOMIZED = [
    scores.APS(randomized=True),
    scores.RAPS(0.05, 1, randomized=True),
    scores.SAPS(0.2, randomized=True),
]


@pytest.mark.parametrize("score", RANDOMIZED, ids=title)
def test_a_draw_belongs_to_its_row(score, tmp_path):
    classifier, test = ts.SetClassifier(None, ts.Conformal(score, 0.2)).calibrate(honest(3000)), honest(9000)
    ts.save(classifier, tmp_path / "file")
    afresh = [ts.load(tmp_path / "file")(row[None]).mask for row in test.logits[:60]]
    assert torch.equal(torch.cat(afresh), classifier(test).mask[:60])
    assert classifier.evaluate(test).coverage == pytest.approx(0.8, abs=0.025)


@pytest.mark.parametrize("score", RANDOMIZED, ids=title)
def test_one_seed_covers_exactly_from_few_rows(score):
    rule, coverages = ts.Conformal(score, 0.2), []
    for _ in range(400):
        probs = (2 * torch.randn(119, 6)).softmax(1)
        labels = draw(probs)
        coverages.append(
            ts.metrics.coverage(rule.calibrate(probs[:19], labels[:19])(probs[19:]), labels[19:])
        )
    assert torch.stack(coverages).mean() == pytest.approx(0.8, abs=0.017)  # 3.5 standard errors.


def test_a_randomised_selector_that_is_restored_for_each_row():
    class Constant(nn.Module):
        def forward(self, evidence):
            return torch.ones_like(evidence.risk)

    selector, rows = ts.Selector(accept_rate=0.3, randomized=True), honest(300)
    classifier = ts.SetClassifier(None, rewards.TopK(1), head=Constant(), selector=selector).calibrate(rows)
    accepted = torch.cat([copy.deepcopy(classifier)(row[None]).accepted for row in rows.logits])
    assert accepted.double().mean() == pytest.approx(0.3, abs=0.09)


def test_the_first_line_says_which_event_a_risk_is_for():
    first, *_ = conformal(selector=ts.Selector(risk=0.02)).summary.text.splitlines()
    assert all(words in first for words in ("risk=0.02", "the set", 'loss="top1"'))
    assert 'loss="top1"' not in conformal(selector=ts.Selector(risk=0.02), loss="top1").summary.text


@pytest.mark.parametrize("route", ["rule", "outputs", "loader"])
def test_a_warning_points_at_the_users_line(route):
    rows, classifier = honest(5), conformal()
    with pytest.warns(UserWarning, match="9 ") as caught:
        if route == "rule":
            classifier.rule.calibrate(rows.logits.softmax(1), rows.labels)
        else:
            classifier.calibrate(rows if route == "outputs" else [(rows.logits, rows.labels)])
    assert [warning.filename for warning in caught] == [__file__]

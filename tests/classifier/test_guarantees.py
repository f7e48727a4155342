"""Which rows each part gets, and the refusals that keep a guarantee from going void in silence."""

import copy

import pytest
import torch

import torchsets as ts
from samples import draw, honest, same_state, telling, votes
from torchsets import heads, rewards, scores


@pytest.fixture(autouse=True)
def every_head_is_kept(monkeypatch):
    """These tests follow rows through the head, and have too few of them for it to win clearly."""
    monkeypatch.setattr("torchsets.selection._trainer._standard_error", lambda *_: -1.0)


class Spy(heads.Residual):
    """A head that tells which rows it validated on or trained on, and which it saw after that."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, evidence):
        self.seen.append(evidence.features[:, 1])
        return super().forward(evidence)


class SpyRule(ts.Conformal):
    def calibrate(self, probs, labels):
        self.seen = probs
        return super().calibrate(probs, labels)


def build(head=None, rule=ts.Conformal, **arguments):
    return ts.SetClassifier(
        None,
        rule(scores.LAC(), 0.2),
        selector=ts.Selector(accept_rate=0.7),
        head=head or heads.Residual(),
        trainer=ts.SeleTrainer(epochs=8, lr=0.03),
        **arguments,
    )


def thresholds(classifier):
    return [classifier.rule.threshold.item(), classifier.selector.threshold.item()]


def rows_of_each_part(classifier, rows):
    """The row numbers that the head, the rule and the selector got in `fit`."""
    classifier.fit(rows)
    assert classifier.summary.head_kept
    *training, selecting, profiling = classifier.head.seen
    assert torch.equal(selecting, profiling)
    head, selector = (torch.isin(rows.features[:, 1], seen) for seen in (torch.cat(training), selecting))
    rule = torch.isin(rows.logits.softmax(1)[:, 0], classifier.rule.seen[:, 0])
    return [part.nonzero()[:, 0] for part in (head, rule, selector)]


@pytest.mark.parametrize(
    ("split", "sizes"),
    [(None, [800, 200, 200]), ({"head": 0.5, "rule": 0.3, "selector": 0.2}, [600, 360, 240])],
)
def test_each_part_gets_its_own_rows(split, sizes):
    parts = rows_of_each_part(build(Spy(), SpyRule, split=split), telling(1200))
    assert list(map(len, parts)) == sizes
    assert len(torch.cat(parts).unique()) == 1200


def test_a_unit_goes_to_one_part_and_gives_a_threshold_one_row():
    rows = telling(1800)
    rows.units = torch.arange(1800) // 3
    parts = [rows.units[part] for part in rows_of_each_part(build(Spy(), SpyRule), rows)]
    assert list(map(len, parts)) == [1200, 100, 100]
    assert len(torch.cat(parts).unique()) == sum(len(part.unique()) for part in parts) == 600


def test_the_row_of_a_unit_is_drawn_at_random():
    p = torch.tensor([0.25, 0.5, 0.75]).repeat(600)
    rows = ts.Outputs(probs=torch.column_stack([p, 1 - p]), labels=[0] * 1800, units=torch.arange(1800) // 3)
    rule = SpyRule(scores.LAC(), 0.1)
    ts.SetClassifier(None, rule, outputs="probs").calibrate(rows)
    assert rule.seen[:, 0].unique(return_counts=True)[1].tolist() == pytest.approx([200] * 3, abs=40)


def test_default_splits():
    rows, selector = telling(500), ts.Selector(accept_rate=0.8)
    for arguments, expected in [
        ({"rule": ts.Conformal(scores.LAC(), 0.1)}, {"rule": 500}),
        ({"rule": rewards.TopK(1), "selector": selector}, {"selector": 500}),
        (
            {"rule": rewards.TopK(1), "selector": selector, "head": heads.Residual()},
            {"head": 400, "selector": 100},
        ),
        ({"rule": ts.Conformal(scores.LAC(), 0.1), "selector": selector}, {"rule": 250, "selector": 250}),
    ]:
        assert ts.SetClassifier(None, **arguments).fit(rows).summary.rows == expected


@pytest.mark.slow
def test_coverage_holds_when_rows_are_split():
    # The rule gets 12 of the 24 rows, so coverage is 11/13. A rank off by one moves it by 0.077.
    classifier = ts.SetClassifier(
        None, ts.Conformal(scores.LAC(), 0.2), selector=ts.Selector(accept_rate=0.5)
    )
    covered = [classifier.calibrate(honest(24)).evaluate(honest(100)).coverage for _ in range(250)]
    assert sum(covered) / 250 == pytest.approx(11 / 13, abs=0.02)


def test_the_seed_and_not_the_order_decides_the_splits():
    rows = telling(600)
    shuffled, state = rows[torch.randperm(600)], torch.get_rng_state()
    assert same_state(build().fit(rows).state_dict(), build().fit(shuffled).state_dict())
    assert thresholds(build().fit(rows)) != thresholds(build(seed=1).fit(rows))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_second_fit_starts_afresh():
    rows = telling(600)
    assert same_state(build().fit(telling(300, 4)).fit(rows).state_dict(), build().fit(rows).state_dict())


def test_calibrating_on_the_rows_of_fit_reuses_its_splits():
    rows = telling(600)
    classifier = build().fit(rows)
    fitted = thresholds(classifier)
    assert classifier.calibrate(telling(600)).summary.rows == {"head": 400, "rule": 300, "selector": 300}
    assert thresholds(classifier.calibrate(rows[torch.randperm(600)])) == fitted
    again = ts.Outputs(logits=rows.logits * (1 + 2e-7), labels=rows.labels, features=rows.features)
    assert thresholds(classifier.calibrate(again)) == pytest.approx(fitted, rel=1e-4)


def test_a_lone_threshold_gets_its_rows_in_random_order():
    # Sorted rows would make a rule's own split, or a certificate's, take the same ranks every time.
    rows = honest(500, 2)
    rows.labels = rows.logits.argmax(1) ^ (torch.rand(500) < 0.05)
    classifier = ts.SetClassifier(None, SpyRule(scores.LAC(), 0.2), temperature="fit")
    seen = classifier.fit(rows).rule.seen
    assert seen[:200, 0].mean() == pytest.approx(0.5, abs=0.1)
    assert torch.equal(classifier.calibrate(rows[torch.randperm(500)]).rule.seen, seen)


def test_a_head_keeps_its_rows_from_another_classifier():
    rows = telling(600)
    other = ts.SetClassifier(
        None, rewards.TopK(1), head=build().fit(rows).head, selector=ts.Selector(risk=0.3, delta=None)
    )
    assert other.calibrate(rows).summary.rows == {"head": 400, "selector": 200}


def test_rows_that_overlap_the_heads_are_refused():
    rows = telling(1200)
    classifier = build().fit(rows[:600])
    before = copy.deepcopy(classifier.state_dict())
    for overlapping in (rows[:100], rows, rows[500:]):
        with pytest.raises(ValueError, match="head was trained on"):
            classifier.calibrate(overlapping)
    assert same_state(classifier.state_dict(), before)


@pytest.mark.parametrize(("classes", "trees"), [(3, 5), (6, 10), (10, 20)])
def test_new_rows_that_merely_equal_the_heads_are_not(classes, trees):
    probs = votes(3000, classes, trees)
    rows = ts.Outputs(probs=probs, labels=draw(probs))
    assert build(outputs="probs").fit(rows[:900]).calibrate(rows[900:]).summary.rows["rule"] == 1050


def test_an_untrained_head_is_refused():
    for method in ("calibrate", "evaluate", "forward"):
        with pytest.raises(ts.NotCalibratedError, match="call fit"):
            getattr(build(), method)(telling(50))


def test_a_selector_goes_out_of_date_with_the_rule_or_the_head():
    rows, new = telling(600), telling(300)
    classifier = build().fit(rows)
    for change in (
        lambda: classifier.rule.calibrate(new.logits[:99].softmax(1), new.labels[:99]),
        lambda: build(classifier.head).fit(telling(600)),
    ):
        change()
        reloaded = build()
        reloaded.load_state_dict(classifier.state_dict())
        for stale in (classifier, reloaded):
            with pytest.raises(ts.NotCalibratedError, match="calibrate on the classifier again"):
                stale(new)
        assert "Out of date" in str(classifier.summary)
        assert len(classifier.calibrate(new)(new)) == 300


def test_a_part_in_two_classifiers():
    rows, rule, selector = honest(200), ts.Conformal(scores.LAC(), 0.1), ts.Selector(accept_rate=0.5)
    first = ts.SetClassifier(None, rule, selector=selector).calibrate(rows)
    deployed = ts.SetClassifier(torch.nn.Identity(), rule, selector=selector)
    assert torch.equal(deployed(rows.logits).accepted, first(rows).accepted)
    others = [
        ts.SetClassifier(None, rule, temperature=2),
        ts.SetClassifier(None, rule, selector=selector, loss="top1"),
    ]
    for other in others:
        with pytest.raises(ts.NotCalibratedError, match="another classifier"):
            other(rows)
    ts.SetClassifier(torch.nn.Tanh(), rule).calibrate([(rows.logits, rows.labels)])
    with pytest.raises(ts.NotCalibratedError, match="rule's threshold"):
        first(rows)
    assert first.summary.coverage is None and first.calibrate(rows).summary.coverage == 0.9


def test_a_fit_that_fails_at_its_last_step_changes_nothing(monkeypatch):
    classifier = build().fit(telling(600))
    head, before = classifier.head, copy.deepcopy(classifier.state_dict())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ts.Selector, "calibrate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        classifier.fit(telling(300, 4))
    assert classifier.head is head and same_state(classifier.state_dict(), before)


def test_too_few_rows_to_split():
    with pytest.raises(ValueError, match="leave none for the"):
        build().fit(telling(2))

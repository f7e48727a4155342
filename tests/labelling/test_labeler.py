import pytest
import torch

import torchsets as ts
from samples import draw


def finished(labeler, truth):
    rounds = 0
    while len(rows := labeler.ask()):
        labeler.tell(rows, truth[rows])
        rounds += 1
    assert rounds <= 6
    return labeler.result()


def clusters(rows=400):
    truth = torch.arange(rows) % 3
    return ts.Outputs(features=4 * torch.eye(8)[truth] + torch.randn(rows, 8), classes=["a", "b", "c"]), truth


@pytest.mark.parametrize("delta", [0.05, None])
@pytest.mark.parametrize("kind", ["logits", "probs", "features"])
def test_the_model_labels_much_of_an_easy_pool_within_the_budget(kind, delta):
    pool, truth = clusters()
    if kind != "features":
        logits = 12 * torch.randn(400, 4).index_fill(1, torch.tensor(3), -torch.inf)
        pool = ts.Outputs(**{kind: logits if kind == "logits" else logits.softmax(1)})
        truth = draw(logits.softmax(1))
    result = finished(ts.Labeler(pool, risk=0.1, budget=120, delta=delta), truth)
    person, model = result.by_person, result.by_model
    assert person.sum() <= 120 and model.sum() > 150 and not (person & model).any()
    assert result.labels[person].equal(truth[person]) and (result.labels >= 0).equal(person | model)
    assert (result.labels != truth)[model].float().mean() <= 0.1
    assert (result.shortlist == truth[:, None]).any(1).all()
    assert f"at most 10% of the model's {int(model.sum())} labels" in str(result)


def test_labels_that_are_known_teach_and_are_free():
    pool, truth = clusters()
    labeler = ts.Labeler(pool, risk=0.1, budget=40, delta=None)
    labeler.tell(range(90), ["abc"[x] for x in truth[:90]])
    assert labeler.result().shortlist[:, 0].eq(truth).float().mean() > 0.9
    result = finished(labeler, truth)
    assert result.by_person.sum() == 130 and result.by_model.sum() > 200


def test_many_labels_correct_a_model_that_confuses_two_classes():
    pool, truth = clusters(600)
    pool = ts.Outputs(logits=pool.features[:, [1, 0, 2]])
    labeler = ts.Labeler(pool, risk=0.1, budget=60, delta=None)
    labeler.tell(range(200), truth[:200])
    assert finished(labeler, truth).by_model.sum() > 300


def test_blanks_are_asked_for_again_and_a_row_of_no_class_is_an_error():
    pool = ts.Outputs(logits=torch.tensor([[5.0, 0.0]]).expand(500, 2))
    labeler = ts.Labeler(pool, risk=0.1, budget=40, delta=None)
    rows = labeler.ask()
    labeler.tell(rows, [None, "", -1, float("nan")] + [0] * 36)
    assert labeler.ask().equal(rows[:4])
    labeler.tell(rows[:4], ["?"] * 4)
    result = labeler.result()
    assert not len(labeler.ask()) and result.by_person.sum() == 36 and result.by_model.sum() < 400
    labeler.tell(rows, [0] * 4 + [None] * 36)
    assert labeler.result().by_model.sum() == 460


def test_a_larger_budget_goes_on_but_another_delta_is_refused():
    pool, truth = clusters()
    labeler = ts.Labeler(pool, risk=0.05, budget=40)
    first = finished(labeler, truth)
    assert not first.by_model.any() and "an audit of about 59 labels" in first.advice
    labeler.budget = 200
    assert finished(labeler, truth).by_model.sum() > 100
    labeler.delta = 0.2
    with pytest.raises(ValueError, match="the audit was drawn for delta=0.05"):
        labeler.ask()


def test_advice_comes_after_the_pilot_and_the_promise_may_then_be_changed():
    logits = 3 * torch.randn(1000, 4)
    truth, labeler = draw(logits.softmax(1)), ts.Labeler(ts.Outputs(logits=logits), risk=0.02, budget=240)
    labeler.tell(rows := labeler.ask(), truth[rows])
    labeler.ask()
    assert "--on-average (delta=None) would label" in labeler.result().advice
    labeler.delta = None
    result = finished(labeler, truth)
    assert result.by_person.sum() <= 240 and "too many errors" in result.advice


@pytest.mark.parametrize("delta", [0.05, None])
@pytest.mark.parametrize(("rows", "budget"), [(1, 1), (3, 100), (50, 1), (30, 30)])
def test_tiny_pools_and_budgets_come_to_an_end(rows, budget, delta):
    pool, truth = clusters(rows)
    for one in (pool, ts.Outputs(logits=pool.features[:, :3])):
        result = finished(ts.Labeler(one, risk=0.05, budget=budget, delta=delta), truth)
        assert result.by_person.sum() <= budget and not result.by_model.any()


@pytest.mark.parametrize(
    ("classes", "rows", "labels", "message"),
    [
        (["cat", "dog"], [0, 2], ["Cat", "dgo"], "row 2 has the label 'dgo'"),
        (["1", "2"], [0], ["0"], "row 0 has the label '0'"),
        (None, [1], [2], "row 1 has the label '2'"),
        (None, [1], [0.5], "row 1 has the label '0.5'"),
        (None, [1, 1], [0, 1], "two different labels"),
        (None, [-1], [0], "rows must lie in 0..2"),
        (None, [0, 1], [0], "one entry for each of the 2 rows"),
    ],
)
def test_a_bad_answer_is_refused_and_changes_nothing(classes, rows, labels, message):
    labeler = ts.Labeler(ts.Outputs(logits=torch.randn(3, 2), classes=classes), risk=0.1, budget=3)
    with pytest.raises(ValueError, match=message):
        labeler.tell(rows, labels)
    assert not labeler.result().by_person.any()


def test_text_names_a_class_and_a_number_counts_them():
    labeler = ts.Labeler(ts.Outputs(logits=torch.randn(3, 3), classes=["1", "002", "x"]), risk=0.1, budget=3)
    labeler.tell([0, 1, 2], ["1", "2.0", 2])
    assert labeler.result().labels.tolist() == [0, 1, 2]


def test_a_pool_must_have_classes_and_one_for_each_row():
    for pool, message in (
        (ts.Outputs(features=torch.randn(5, 2)), "give classes="),
        (ts.Outputs(logits=torch.randn(5, 2), multilabel=True), "multi-label"),
    ):
        with pytest.raises(ValueError, match=message):
            ts.Labeler(pool, risk=0.1, budget=3)

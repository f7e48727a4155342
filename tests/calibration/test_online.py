"""A threshold that follows the data."""

from collections import deque

import pytest
import torch

import torchsets as ts
from samples import draw, honest, votes
from torchsets import scores


def online(**more):
    rows = honest(500)
    return ts.OnlineConformal(scores.LAC(), 0.1, **more).calibrate(rows.logits.softmax(1), rows.labels)


@pytest.mark.parametrize("late", [0, 20])
@pytest.mark.parametrize("change", ["none", "abrupt", "gradual", "adversarial", "ties"])
def test_the_long_run_miss_rate_is_within_its_bound_on_any_sequence(change, late):
    rule, waiting, misses, steps = online(step=0.02), deque(), 0, 400
    for step in range(steps):
        probs = votes(10) if change == "ties" else honest(10).logits.softmax(1)
        mask, noise = rule(probs), {"abrupt": step > 200, "gradual": step / steps}.get(change, 0)
        labels = draw(probs + noise)
        if (
            change == "adversarial"
        ):  # A class outside the set where there is one; but every answer for a while.
            labels = probs.argmax(1) if 100 < step < 150 else mask.byte().argmin(1)
        misses += int((~mask[range(10), labels]).sum())
        waiting.append((probs, labels, mask))
        if len(waiting) > late // 10:
            rule.update(*waiting.popleft())
    assert abs(misses / 4000 - 0.1) <= (1 + (late + 10) * 0.02) / (0.02 * 4000)


def test_the_level_follows_its_formula_and_a_late_label_is_judged_by_its_own_set(device):
    probs = torch.tensor([[0.9, 0.1]], device=device).expand(3, -1)
    true = torch.linspace(0, 1, 101).double()
    rule = ts.OnlineConformal(scores.LAC(), 0.2, step=0.1, decay=0.6).calibrate(
        torch.stack([true, 1 - true], 1), [0] * 101
    )
    assert float(rule.threshold) == pytest.approx(0.2)
    rule.update(probs, [1, 0, 1], mask=torch.tensor([[1, 0], [1, 0], [1, 1]]).bool())
    assert float(rule.threshold) == pytest.approx(0.2 - 0.1 * 0.8 + 0.1 * 0.2 * (2**-0.6 + 3**-0.6))


def test_in_a_classifier_it_promises_only_the_long_run_and_resumes_from_a_file(in_tmp):
    rule, selector = ts.OnlineConformal(scores.APS(), 0.1), ts.Selector(accept_rate=0.5)
    with pytest.raises(ValueError, match='use loss="top1"'):
        ts.SetClassifier(None, rule, selector=selector)
    classifier = ts.SetClassifier(None, rule, selector=selector, loss="top1", temperature=2).calibrate(
        honest(500)
    )
    rows = honest(200)
    rule.update(classifier(rows).probs, rows.labels.roll(1))
    ts.save(classifier, "p")
    loaded = ts.load("p")
    for one in (classifier, loaded):
        one.rule.update(one(rows).probs, rows.labels)
    assert torch.equal(loaded(rows).mask, classifier(rows).mask) and loaded.summary == classifier.summary
    assert (
        loaded.summary.coverage is None
        and "In the long run" in loaded.summary.text
        and "of 400" in loaded.summary.text
    )
    assert loaded.guarantees == [] and "Watched with labels" not in ts.Monitor(loaded).summary

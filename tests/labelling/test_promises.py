"""Both promises, on pools that are made to break them, and for users who stop, skip and go on at will."""

import itertools
import math

import numpy as np
import pytest
import torch

import torchsets as ts
from torchsets.labelling._promises import BLANK, Certificate, Round, picked_on_average


def bet(rows, stake, chances, asked):
    return Round("bet", 1, 0.1, 0.1, rows, 0 * rows, rows / 1000, chances, asked, stake)


def test_the_wealth_has_the_mean_one_over_every_way_to_draw_two_bets():
    truth, mean = np.array([1, 0, 1, 1]), 0
    for first, second in itertools.product(itertools.product([False, True], repeat=4), repeat=2):
        first, second, rows = np.array(first), np.array(second), np.arange(4)
        if (first & second).any():
            continue
        one, other = np.array([0.3, 0.4, 0.5, 0.6]), np.full(4, 0.5 if (first & (truth == 1)).any() else 0.7)
        bets = [bet(rows, 0.2, one, first), bet(rows[~first], 0.6, other[~first], second[~first])]
        chance = np.where(first, one, (1 - one) * np.where(second, other, 1 - other)).prod()
        mean += chance * math.exp(math.log(10) - Certificate(bets, truth, 0.1, 0.1).room)
    assert mean == pytest.approx(1)


@pytest.mark.parametrize("errors", ["even", "late", "block"])
def test_no_step_of_any_bet_certifies_too_much_more_often_than_delta(errors):
    """The user raises the stake, leaves errors blank, confirms right rows unasked, and looks every time."""
    rng, rows, broken, certified = np.random.default_rng(0), np.arange(400), 0, 0
    truth = {"even": rows % 9 == 0, "late": (rows > 280) & (rows % 2 == 0), "block": rows % 100 < 11}[
        errors
    ] * 1
    for _ in range(400):
        labels, bets, is_broken, left, last = np.full(400, BLANK), [], False, rows, 0
        for stake in (0.1, 0.2, 0.3):
            chances = np.full(len(left), -math.expm1(-(stake - last) * 1.7))
            asked = rng.random(len(left)) < chances
            bets.append(bet(left, stake, chances, asked))
            audited, left, last = left[asked], left[~asked], stake
            for told in (audited[truth[audited] == 0], audited, left[truth[left] == 0][:5]):
                labels[told] = truth[told]
                found = Certificate(bets, labels, 0.1, 0.1).rows
                is_broken |= truth[found].sum() > 0.1 * len(found)
                certified += len(found) > 0
        broken += is_broken
    assert broken <= 0.1 * 400
    assert certified > 0


@pytest.mark.parametrize("unasked", [0, 60])
def test_the_mean_error_of_a_sample_is_within_the_risk(unasked):
    rng, rows, errors = np.random.default_rng(0), np.arange(300), []
    truth = ((rows % 14 == 0) | ((rows > 150) & (rows % 2 == 0))) * 1
    for _ in range(2000):
        asked, labels = rng.permutation(300) < 60, np.full(300, BLANK)
        labels[asked], labels[rows[truth == 0][:unasked]] = truth[asked], 0
        sample = Round("sample", 60, 0.2, None, rows, 0 * rows, rows / 300, np.full(300, 0.2), asked)
        picked = picked_on_average(sample, labels)
        errors.append(truth[picked].sum() / max(1, len(picked)))
    assert 0.1 < np.mean(errors) <= 0.2


def stubborn_pool():
    """Each row is there twice, all are equally sure, and 11% are wrong, of which the first half has none."""
    truth = ((torch.arange(150) >= 75) & (torch.arange(150) % 9 < 2)).long().repeat_interleave(2)
    return ts.Outputs(logits=torch.tensor([[9.0, 0.0]]).expand(300, 2)), truth


def test_a_user_who_raises_the_budget_until_the_result_pleases_is_seldom_misled():
    (pool, truth), broken = stubborn_pool(), 0
    for seed in range(12):
        labeler, is_broken = ts.Labeler(pool, risk=0.08, budget=50, delta=0.2, seed=seed), False
        for labeler.budget in (50, 120):
            while len(rows := labeler.ask()):
                labeler.tell(rows, truth[rows])
                rows = labeler._certificate().rows
                is_broken |= bool(truth[rows].sum() > 0.08 * len(rows))
        broken += is_broken
    assert broken <= 5  # A rate of 0.2 gives more with a probability of 2%.


def test_a_sample_is_drawn_once_and_counts_only_when_whole():
    pool, truth = stubborn_pool()
    labeler = ts.Labeler(pool, risk=0.3, budget=30, delta=None)
    rows = labeler.ask()
    labeler.tell(rows[1:], truth[rows[1:]])
    assert labeler.ask().tolist() == rows[:1].tolist() and not labeler.result().by_model.any()
    labeler.tell(rows, truth[rows])
    before, labeler.budget = labeler.result(), 200
    assert not len(labeler.ask()) and before.by_model.any() and "half of the time" in before.promise
    assert labeler.result().labels.equal(before.labels) and "one audit" in labeler.result().advice
    labeler.tell(before.by_model.nonzero()[0], [0])
    assert "no longer holds if" in labeler.result().promise
    labeler.risk = 0.4
    with pytest.raises(ValueError, match="the audit was drawn for risk=0.3"):
        labeler.result()

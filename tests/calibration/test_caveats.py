"""A summary's guarantee says just what is true, and a score that would void it is refused."""

import pytest
import torch

import torchsets as ts
from samples import honest
from torchsets import scores


def summary(**settings):
    return (
        ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.2, **settings))
        .calibrate(honest(600))
        .summary.text
    )


def test_a_confidence_is_said_to_be_for_each_group_by_itself():
    assert "That confidence is for each class by itself" in summary(by="class", delta=0.1)
    assert "by itself" not in summary(delta=0.1) + summary(by="class")


def test_pooled_classes_are_left_out_of_the_guarantee_for_each():
    text = summary(by="class", min_rows=100)
    assert "Guarantee: Within each class that had at least 100 rows, " in text
    assert "Those with fewer rows have that guarantee together, and not each." in text


class Own(scores.Score):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, probs):
        return self.fn(probs)


@pytest.mark.parametrize(
    "fn", [lambda p: p / p.max(), lambda p: p / p.mean(0), lambda p: p.argsort(0).argsort(0).to(p)]
)
@pytest.mark.parametrize("tuned", [False, True])
def test_a_score_that_depends_on_the_other_rows_is_refused(fn, tuned):
    rule = ts.Conformal(ts.Tuned([Own(fn)]) if tuned else Own(fn), 0.1)
    with pytest.raises(ValueError, match="Own gives a row other scores alone than in a batch"):
        ts.SetClassifier(None, rule).calibrate(honest(200))


@pytest.mark.parametrize(
    "fn",
    [
        lambda p: p + torch.rand_like(p),
        lambda p: (p - p.amin(1, keepdim=True)).log(),
        lambda p: p @ torch.linspace(-1, 1, p.shape[1] ** 2).view(p.shape[1], -1).sin(),
    ],
)
def test_random_infinite_and_rounded_scores_pass(fn):
    assert ts.SetClassifier(None, ts.Conformal(Own(fn), 0.1)).calibrate(honest(200)).summary.coverage == 0.9

"""Plots and intervals."""

import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

import torchsets as ts
from samples import honest
from torchsets import plots, scores
from torchsets._core import intervals

NAMES = ["<b>", "$x_1$", "=1+1", "$\\bad{$", "é 猫", "{{ 7 }}&amp;"]


@pytest.fixture
def ax():
    return Figure().add_subplot()


def fitted(**more):
    rule = ts.Conformal(scores.LAC(), 0.1)
    return ts.SetClassifier(None, rule, classes=NAMES, **more).calibrate(honest(2000))


def test_coverage_by_alpha(ax):
    classifier, rows = fitted(), honest(500)
    plots.coverage_by_alpha(classifier.rule, rows.logits.softmax(1), rows.labels, alphas=[0.3, 0.1], ax=ax)
    expected = [[a, classifier.with_alpha(a).evaluate(rows).coverage] for a in (0.1, 0.3)]
    assert ax.lines[1].get_xydata().tolist() == expected


def test_set_sizes(ax):
    plots.set_sizes(torch.arange(4) < torch.tensor([[0], [2], [2], [2]]), ax=ax)
    assert [(bar.get_center()[0], bar.get_height()) for bar in ax.patches] == [(0, 0.25), (1, 0), (2, 0.75)]
    many = plots.set_sizes(torch.arange(999) < torch.arange(1000)[:, None], ax=Figure().add_subplot())
    assert [bar.get_height() for bar in many.patches] == pytest.approx([0.025] * 40)


def test_class_coverage(ax):
    mask = torch.tensor([[1, 0, 0], [0, 0, 1], [1, 0, 0]])
    plots.class_coverage(mask, [0, 2, 2], classes=NAMES[:3], ax=ax)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["=1+1", "<b>"]
    assert ax.lines[0].get_ydata().tolist() == [0.5, 1]


def test_risk_by_acceptance(ax):
    plots.risk_by_acceptance([2.0, 1.0], [1, 0], ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[0.5, 0], [1, 0.5]]


def test_images(ax):
    prediction = ts.SetClassifier(None, ts.rewards.TopK(2), classes=NAMES)(
        torch.arange(6.0).expand(2, 6).neg()
    )
    plots.images(torch.randn(2, 1, 4, 4), prediction, [0, 2], ax=ax)
    assert [panel.texts[0].get_text() for panel in ax.child_axes] == ["<b>, $x_1$", "<b>, $x_1$\ntruth: =1+1"]


def test_intervals_against_scipy():
    for hits in (0, 7, 20):
        expected = stats.binomtest(hits, 20).proportion_ci()
        assert intervals.of_mean(torch.arange(20) < hits, torch.ones(20)) == pytest.approx(tuple(expected))
    x = torch.rand(30).double()
    assert intervals.of_mean(x, torch.ones_like(x)) == pytest.approx(
        tuple(stats.ttest_1samp(x, 0).confidence_interval())
    )

"""Plots, intervals, and the page."""

import base64
import html
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

import torchsets as ts
from samples import honest
from torchsets import metrics, plots, report, scores
from torchsets._core import intervals
from torchsets.report._findings import Findings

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


def test_a_broken_promise_is_marked_and_the_worst_classes_are_right():
    classifier, rows = fitted(selector=ts.Selector(risk=0.1, delta=0.1)), honest(1000)
    assert not any(line.short for line in Findings(classifier, rows).lines)
    rows.labels[:400] = 3
    found = Findings(classifier, rows)
    assert [line.name for line in found.lines if line.short] == ["coverage", "risk of the accepted"]
    shares = metrics.class_coverage(classifier(rows).mask, rows.labels)
    assert [row["coverage"] for row in found.worst_classes()] == [f"{x:.1%}" for x in shares.sort().values]
    assert found.worst_classes()[0]["class"] == NAMES[3]


@pytest.fixture
def page(tmp_path):
    classifiers = {"<i>one</i>": fitted(), "two": fitted(selector=ts.Selector(accept_rate=0.5))}
    report.write(
        classifiers, honest(300), tmp_path / "r.html", title="<script>", images=torch.rand(20, 3, 8, 8)
    )
    return tmp_path / "r.html"


def test_the_page_stands_alone_and_names_stay_text(page):
    text = page.read_text("utf-8")
    assert not re.search("<b>|<i>|<script", text) and all(html.escape(name) in text for name in NAMES)
    links = re.findall('(?:src|href)="(.*?)"', text)
    assert all(link.startswith(("data:", "#")) for link in links)
    pictures = [
        ElementTree.fromstring(base64.b64decode(link.split(",")[1])) for link in links if "base64" in link
    ]
    assert len(pictures) == 12 and set(NAMES) <= set(pictures[2].itertext())


@pytest.mark.skipif(shutil.which("chromium") is None, reason="no Chromium on the PATH")
def test_chromium_shows_every_picture(page):
    probe = (
        "onload = () => document.title = [...document.images].filter(i => i.naturalWidth).length + ' shown'"
    )
    page.write_text(page.read_text("utf-8") + f"<script>{probe}</script>", "utf-8")
    quiet = [
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        "--headless",
        *quiet,
        *as_root,
        f"--user-data-dir={page.parent}",
        "--dump-dom",
        page.as_uri(),
    ]
    assert (
        "<title>12 shown</title>"
        in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    )


@pytest.mark.filterwarnings("ignore:no threshold")
def test_one_row_and_nothing_accepted(tmp_path):
    report.write(fitted(selector=ts.Selector(risk=1e-4, delta=0.1)), honest(1), tmp_path / "r.html")
    assert "no rows" in (tmp_path / "r.html").read_text("utf-8")

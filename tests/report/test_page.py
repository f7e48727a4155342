"""The report: its figures against loops over the rows, and the page in a real browser."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import torchsets as ts
from samples import honest, tagged
from torchsets import report, rewards, scores
from torchsets.report import _findings
from torchsets.report._findings import Findings, short_names
from torchsets.report._outcome import of_100

NAMES = ["<b>", "$x_1$", "=1+1", "$\\bad{$", "é 猫", "{{ 7 }}&amp;"]


def fitted(rule=None, **more):
    rule = rule or ts.Conformal(scores.LAC(), 0.1)
    return ts.SetClassifier(None, rule, classes=NAMES, **more).calibrate(honest(2000))


def triage():
    rule = ts.Conformal(scores.LAC(), 0.1, by="accepted")
    return fitted(rule, selector=ts.Selector(risk=0.2, delta=0.1), loss="top1")


@pytest.fixture
def written(tmp_path):
    def written(*arguments, **options):
        report.write(*arguments, tmp_path / "r.html", **options)
        return (tmp_path / "r.html").read_text("utf-8")

    return written


def test_what_the_user_gets():
    probs = [[0.9, 0.1, 0.0]] * 5 + [[0.5, 0.4, 0.1]] * 4 + [[0.34, 0.33, 0.33]]
    rows = ts.Outputs(probs=probs, labels=[0, 0, 0, 0, 1, 0, 1, 1, 2, 0])
    assert Findings(ts.SetClassifier(None, rewards.Linear(0.3), outputs="probs"), rows).outcome.as_text(
        "rows"
    ) == (
        "Of 100 rows like these:\n"
        "  90 are answered automatically, with 1.4 classes on average.\n"
        "  20 of those lack the true class, which is 22.2% of the answers. No guarantee covers that rate.\n"
        "  10 get no answer, and are left to a person."
    )
    sets = ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.3), outputs="probs").calibrate(rows)
    assert Findings(sets, rows).outcome.as_text("rows") == (
        "Of 100 rows like these:\n"
        "  60 get a set of one class.\n"
        "  10 of those are wrong, which is 16.7% of the answers. No guarantee covers that rate.\n"
        "  40 get a shortlist, of 2.0 classes on average. It holds the truth 75% of the time. No guarantee "
        "covers that rate."
    )
    assert [of_100(x) for x in (0, 1e-5, 0.021, 0.5, 0.996, 0.99999, 1)] == [
        *("0", "under 0.1", "2.1", "50", "99.6", "over 99.9", "100")
    ]


def test_the_tables_against_loops():
    classifier, rows = triage(), honest(600)
    found, p = Findings(classifier, rows), classifier(rows)
    each = list(
        zip(rows.labels.tolist(), p.probs.argmax(1).tolist(), p.sets(), p.accepted.tolist(), strict=True)
    )
    assert found.outcome.error_rate == pytest.approx(found.figures.risk)
    for line in _findings.by_predicted_class(found):
        wrong = [
            y != top for y, top, _, accepted in each if accepted and NAMES[top] == line["predicted class"]
        ]
        assert (line["answered"], line["wrong"]) == (str(len(wrong)), f"{np.mean(wrong):.1%}")
    table = _findings.by_true_class(found)
    for line in table:
        held = [y in members for y, _, members, _ in each if NAMES[y] == line["true class"]]
        assert (line["rows"], line["in the set"]) == (str(len(held)), f"{np.mean(held):.1%}")
    highs = [int(line["95% interval"][:-1].split()[-1]) for line in table]
    assert len(table) == 6 and highs == sorted(highs)
    pairs = Counter((NAMES[y], NAMES[top]) for y, top, *_ in each if y != top)
    listed = [(pairs[x["true class"], x["taken for"]], int(x["rows"])) for x in _findings.confusions(found)]
    assert listed == [(count, count) for _, count in pairs.most_common(10)]
    errors = [row for row, (y, top, *_) in enumerate(each) if y != top]
    assert _findings.errors_by_confidence(found).tolist() == sorted(
        errors, key=lambda row: -p.probs[row].max()
    )


@pytest.mark.parametrize("build", [triage, lambda: fitted(ts.Conformal(scores.APS(), 0.4), allowed=range(5))])
@pytest.mark.filterwarnings("ignore:.*allowed")
def test_the_trade_off_is_what_another_alpha_gives(build):
    classifier, rows = build(), honest(500)
    points = list(_findings.sets_by_alpha(Findings(classifier, rows)))
    assert len(points) > 1
    for point in points:
        other = classifier.with_alpha(point.alpha)(rows)
        shown = other.accepted if classifier.selector is None else ~other.accepted
        mask, labels = other.mask[shown], rows.labels[shown]
        expected = [float(ts.metrics.coverage(mask, labels)), float(ts.metrics.mean_size(mask))]
        assert [point.coverage, point.size] == pytest.approx(expected)


def test_lists_of_synonyms_are_cut_to_their_first():
    many = [f"bird {k}, Avis {k}" for k in range(100)]
    assert short_names([*many, "crane, bird", "crane, machine"])[-3:] == [
        "bird 99",
        "crane, bird",
        "crane, machine",
    ]
    assert short_names(["Paris, Texas", "Rome"]) == ["Paris, Texas", "Rome"]


def test_the_trade_off_foretells_another_certificate():
    def certified(risk):
        return fitted(rewards.TopK(1), selector=ts.Selector(risk=risk, delta=0.1))

    rows = honest(8000)
    last = _findings.risk_table(Findings(certified(0.15), rows))[-1]
    refitted = np.median([certified(0.2).evaluate(rows).accept_rate for _ in range(9)])
    assert last["risk"] == "0.2" and float(last["with a certificate"][:-1]) / 100 == pytest.approx(
        refitted, abs=0.05
    )


def test_what_says_nothing_is_left_out_and_nothing_is_repeated(written):
    top = written(fitted(rewards.TopK(1)), honest(200))
    assert not re.search("How many classes|shortlist,|regret|All predictors|mean set size", top)
    several = written({"a": fitted(), "b": fitted(rewards.TopK(2)), "c": fitted(temperature=2)}, honest(200))
    assert [several.count(f">{x}") for x in ("All predictors", "The most confident errors")] == [1, 2]


def test_the_page_stands_alone_and_names_stay_text(written):
    text = written({"<u>one</u>": fitted(), "two": triage()}, honest(300), title="<script>alert")
    assert not re.search("<b><b>|<td[^>]*><b>|<u>|<script>alert", text)
    assert all(html.escape(name) in text for name in NAMES)
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="(.*?)"', text))


@pytest.mark.parametrize("source", ["images", "first images", "loader", "paths", "shuffled", "none"])
def test_an_error_is_shown_with_its_own_image(source, written, tmp_path):
    """Row k has k white pixels, and the model grows surer with k."""

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.pad(x.sum((2, 3)) / 10, (0, 1))

    images, labels = (
        (torch.arange(64) < torch.arange(1, 41)[:, None]).float().view(40, 1, 8, 8),
        torch.arange(40) % 2,
    )
    classifier = ts.SetClassifier(Model(), rewards.TopK(1))
    data = DataLoader(TensorDataset(images, labels), 16, shuffle=source == "shuffled")
    if source == "paths":
        paths = [tmp_path / f"{row}.png" for row in range(40)]
        for path, image in list(zip(paths, images, strict=True))[:-1]:
            Image.fromarray(255 * image[0].byte().numpy()).save(path)
        data = ts.Outputs(logits=Model()(images), labels=labels, paths=paths)
    given = {"images": images, "first images": images[:6], "none": False}.get(source)
    photos = re.findall(
        'image/jpeg;base64,(.*?)"',
        written(classifier, data, images=given, embed_photos=given is None or given is False),
    )
    white = [
        round(64 * (np.asarray(Image.open(io.BytesIO(base64.b64decode(x)))) > 127).mean()) for x in photos
    ]
    surest = list(range(40, 16, -2))
    assert white == {"first images": [6, 4, 2], "paths": surest[1:], "shuffled": [], "none": []}.get(
        source, surest
    )


def test_images_of_another_shape_are_refused(written):
    with pytest.raises(ValueError, match=r"\[C, H, W\].*\[8, 8\]"):
        written(fitted(), honest(9), images=torch.rand(9, 8, 8))


@pytest.mark.filterwarnings("ignore:no threshold")
def test_one_row_no_labels_and_many_labels(written):
    assert "no rows" in written(fitted(selector=ts.Selector(risk=1e-4, delta=0.1)), honest(1))
    blurred = ts.Outputs(logits=honest(500).logits / 3)
    assert "Drift: these rows" in written(
        {"a": fitted(), "b": triage()}, blurred, images=torch.rand(3, 3, 4, 4)
    )
    tags = ts.SetClassifier(None, ts.multilabel.Conformal(0.2), outputs="multilabel").calibrate(tagged(500))
    assert "lack a true label" in written(tags, tagged(500))


PROBE = """
const seen = selector => all(selector).filter(x => x.checkVisibility());
const column = (table, k) => [...table.tBodies[0].rows].map(row => parseFloat(row.cells[k].textContent));
onload = () => {
  const found = {chosen: seen(".verdict h2").map(x => x.innerText), width: innerWidth};
  document.querySelector(".compared a").click();
  const table = seen("table.folded")[1];
  found.then = seen(".verdict h2").map(x => x.innerText);
  found.folded = seen("tr").filter(x => table.tBodies[0].contains(x)).length;
  table.querySelectorAll("th button")[1].click();
  found.falling = column(table, 1);
  table.querySelectorAll("th button")[1].click();
  found.rising = column(table, 1);
  table.parentElement.nextElementSibling.click();
  found.unfolded = seen("tr").filter(x => table.tBodies[0].contains(x)).length;
  found.blank = [...document.images].filter(x => !x.naturalWidth).length;
  found.overflow = document.documentElement.scrollWidth - document.documentElement.clientWidth;
  parent.document.title = JSON.stringify(found);
};
"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("chromium") is None, reason="no Chromium on the PATH")
def test_a_thousand_classes_on_a_phone(written, tmp_path):
    names, rule = [f"a_class_with_a_long_name_{k}" for k in range(1000)], ts.Conformal(scores.LAC(), 0.1)
    sound = ts.SetClassifier(None, rule, classes=names).calibrate(honest(2000, 1000))
    easy = honest(2000, 1000)
    easy.labels = easy.logits.argmax(1)
    broken = ts.SetClassifier(
        None, ts.Conformal(scores.LAC(), 0.1), classes=names, trust=["labels"]
    ).calibrate(easy)
    rows = honest(3000, 1000)
    page = written({"sound": sound, "other": broken}, rows, images=torch.rand(3000, 3, 4, 4))
    framed = html.escape(f"{page}<script>{PROBE}</script>")
    (tmp_path / "phone.html").write_text(
        f'<meta charset="utf-8"><iframe width=360 srcdoc="{framed}"></iframe>', "utf-8"
    )
    quiet = [
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    options = ["--headless", *quiet, *as_root, f"--user-data-dir={tmp_path}", "--dump-dom"]
    dom = subprocess.check_output(
        ["chromium", *options, (tmp_path / "phone.html").as_uri()], timeout=120
    ).decode()
    found = json.loads(re.search("<title>({.*?)</title>", dom)[1])
    counts = sorted(rows.labels.unique(return_counts=True)[1].tolist())
    assert (found.pop("rising"), found.pop("falling")) == (counts, counts[::-1])
    assert found == {
        "chosen": ["Verdict\nBroken other"],
        "then": ["Verdict\nKept sound"],
        "width": 360,
        "folded": 10,
        "unfolded": len(counts),
        "blank": 0,
        "overflow": 0,
    }

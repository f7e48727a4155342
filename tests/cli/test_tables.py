"""Tables of scores as they are really saved, through the command line."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import torchsets as ts
from samples import draw, honest

pytestmark = pytest.mark.usefixtures("in_tmp")

NAMES = ["007", "NA", "=1+1", "crème, brûlée"]
PROBS = (2 * torch.randn(40, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))).softmax(1)
LABELS = torch.multinomial(PROBS, 1, generator=torch.Generator().manual_seed(0))[:, 0]
IDS = [f"{row:03}" for row in range(40)]
ROWS = [
    ["id", *NAMES, "label"],
    *([i, *map(repr, p), NAMES[y]] for i, p, y in zip(IDS, PROBS.tolist(), LABELS, strict=True)),
]


def text(rows=ROWS, comma=False, **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | options).writerows(
        [cell.replace(".", ",") if comma else cell for cell in row] for row in rows
    )
    return file.getvalue()


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


VARIANTS = {
    "clean": text(),
    "semicolons and decimal commas": text(comma=True, delimiter=";"),
    "quoted decimal commas": text(comma=True),
    "tabs": text(delimiter="\t"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "a byte-order mark and CRLF": "\ufeff" + text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r"),
    "a title": "Scores, 2026\n\n" + text(),
    "a title from a spreadsheet": "Scores;v1.5;;;;\n;;;;;\n" + text(comma=True, delimiter=";"),
    "a comment and sep=": "sep=;\n# made on Monday\n" + text(delimiter=";"),
    "empty rows": "\n" + text([ROWS[0], [], *ROWS[1:9], [], [""] * 6, ["  "], *ROWS[9:], [""] * 6, []]),
    "spaces": text([[f" {cell} " for cell in row] for row in ROWS]),
    "a pandas index": text([["" if not at else str(at - 1), *row] for at, row in enumerate(ROWS)]),
    "that index read again": text(
        [["Unnamed: 0" if not at else str(at), *row] for at, row in enumerate(ROWS)]
    ),
    "a separator at the end": text([[*row, ""] for row in ROWS]),
    "the label first": text([[row[-1].replace("label", "Label"), *row[:-1]] for row in ROWS]),
    "labels as numbers": text(
        [ROWS[0], *([*row[:-1], f"{y}.0"] for row, y in zip(ROWS[1:], LABELS, strict=True))]
    ),
    "a row of group names": text([["about", *["model"] * 4, "about"], *ROWS]),
    "mixed line ends": text(ROWS[:9]) + text(ROWS[9:], lineterminator="\r\n"),
    "a quoted cell after a space": text(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "numpy's mark before the header": "# " + text(),
    "a line break in a cell": text([ROWS[0], [*ROWS[1][:-1], ROWS[1][-1] + "\n"], *ROWS[2:]]),
    "no last newline": text().rstrip(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_as_the_clean_table(variant):
    Path("a [1].csv").write_bytes(VARIANTS[variant].encode())
    rows = ts.Outputs.load("a [1].csv")
    assert torch.equal(rows.probs, PROBS) and torch.equal(rows.labels, LABELS)
    assert rows.classes == tuple(NAMES) and list(rows.ids) == IDS


def test_parquet_and_other_writers():
    columns = dict(zip(NAMES, PROBS.log().float().T.numpy(), strict=True), label=LABELS.numpy(), path=IDS)
    pl.DataFrame(columns).write_parquet("a.parquet")
    pd.DataFrame(columns).to_csv("a.tsv", sep="\t")
    for rows in map(ts.Outputs.load, ("a.parquet", "a.tsv")):
        assert torch.equal(rows.logits.float(), PROBS.log().float()) and torch.equal(rows.labels, LABELS)
        assert rows.classes == tuple(NAMES) and list(rows.paths) == IDS
    pl.DataFrame({"logits": PROBS.log().tolist(), "label": LABELS.tolist()}).write_parquet("lists.parquet")
    assert torch.equal(ts.Outputs.load("lists.parquet").logits, PROBS.log())
    np.savetxt("bare.csv", PROBS, delimiter=",")
    pd.DataFrame(PROBS.numpy()).to_csv("numbered.csv")
    assert [len(ts.Outputs.load(name).probs) for name in ("bare.csv", "numbered.csv")] == [40, 40]
    Path("two.csv").write_text("no;yes\n0,25;0,75\n1;0\n")
    assert ts.Outputs.load("two.csv").probs.tolist() == [[0.25, 0.75], [1, 0]]


def test_fit_and_predict_match_columns_by_name_and_keep_ids(run):
    Path("a.csv").write_text(text(), "utf-8")
    Path("b.csv").write_text(text([row[::-1] for row in ROWS]), "utf-8")
    run("fit a.csv -o p --alpha 0.2")
    expected = ts.Conformal(ts.scores.LAC(), 0.2).calibrate(PROBS, LABELS)(PROBS)
    found = lines(run("predict p b.csv"))
    assert [sorted(line["classes"]) for line in found] == [row.nonzero()[:, 0].tolist() for row in expected]
    assert [line["id"] for line in found] == IDS and found == lines(run("predict p a.csv"))
    assert run("evaluate p a.csv --json") == run("evaluate p b.csv --json")
    table = list(csv.DictReader(io.StringIO(run("predict p b.csv --format csv"))))
    assert [row["names"].removeprefix("'") for row in table] == ["|".join(x["names"]) for x in found]
    assert {row["names"][:5] for row in table if "=" in row["names"][:2]} == {"'=1+1"}


def changed(row, column, cell):
    return text(
        [
            [cell if (r, c) == (row, column) else x for c, x in enumerate(cells)]
            for r, cells in enumerate(ROWS)
        ]
    )


def with_column(name, cell, logits=False):
    rows = (
        [[row[0], *(repr(np.log(float(x)).item()) for x in row[1:5]), row[5]] for row in ROWS[1:]]
        if logits
        else ROWS[1:]
    )
    return text([[*ROWS[0], name], *([*row, cell(at)] for at, row in enumerate(rows))])


BAD = {
    "row 0 has 'n/a' in the column '007'": changed(1, 1, "n/a"),
    "row 39 has nothing in the column 'NA'": changed(40, 2, ""),
    "row 4 has no label": changed(5, 5, ""),
    "'owl' fits no class": changed(5, 5, "owl"),
    "row 2 has nothing": text([*ROWS[:3], ROWS[3][:3], *ROWS[4:]]),
    "row 2 has more than the 6 cells": text([*ROWS[:3], [*ROWS[3], "1"], *ROWS[4:]]),
    "columns age hold numbers": with_column("age", lambda at: f"{at}.5"),
    "row 0 has '-'": text([ROWS[0], ["-"] * 5 + ["NA"], *ROWS[1:]]),
    "row 3000 has more than": text([ROWS[0], *ROWS[1:] * 75, [*ROWS[3], "1"]]),
    "columns margin hold numbers": with_column("margin", lambda at: f"0.{at + 50}"),
    "columns fold hold numbers": with_column("fold", lambda at: str(at % 5), logits=True),
    "sums to 100, as percentages": text([NAMES, *(map(repr, row) for row in (100 * PROBS).tolist())]),
    "has no labels": text([row[:-1] for row in ROWS]),
    "2 columns named 'label'": with_column("label", str),
    "no rows": text(ROWS[:1]),
    "two or more classes": "a b\n0.5 0.5\n",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_table_is_refused_with_its_cause(message, refused):
    Path("a.csv").write_text(BAD[message], "utf-8")
    refused("fit a.csv -o p", message)


def test_options_for_columns_and_other_mistakes(run, refused):
    Path("a.csv").write_text(with_column("fold", lambda at: str(at % 5)).replace("label", "truth"), "utf-8")
    assert "on 40 rows" in run("fit a.csv -o p --label-column truth --ignore-column fold")
    assert lines(run("predict p a.csv --id-column fold"))[6]["id"] == "1"
    refused("fit a.csv -o p --label-column y", "no column 'y' for --label-column")
    Path("b.csv").write_text(text().replace("NA", "owl"), "utf-8")
    refused("predict p b.csv", "it has the columns owl, but the classes are NA")
    Path("b.csv").write_bytes(text().encode("cp1252"))
    refused("predict p b.csv", "not UTF-8")
    Path("b.parquet").write_text("no")
    refused("predict p b.parquet", "b.parquet: it is not a whole table")


def test_arrays_with_other_names_and_labels_in_text(run, refused):
    rows = honest(100, 4)
    np.savez("a.npz", predictions=rows.logits, ground_truth=rows.labels)
    np.save("a.npy", rows.logits)
    np.savetxt("numbers.txt", rows.labels)
    Path("names.txt").write_text("\ufefflabel\r\n" + "\r\n".join(NAMES[y] for y in rows.labels), "utf-8")
    Path("classes.json").write_text(json.dumps(NAMES))
    refused(
        "fit a.npz -o p",
        "['predictions', 'ground_truth']; rename them or, on the command line, pick them with --scores",
    )
    expected = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1)).calibrate(rows).rule.threshold
    for source in (
        "a.npz --scores predictions --label-column ground_truth",
        "a.npy --labels numbers.txt",
        "a.npy --labels names.txt --classes classes.json",
    ):
        run(f"fit {source} -o p")
        assert ts.load("p").rule.threshold == expected
    np.savez("b.npz", logits=rows.logits, labels=np.array(["owl"] * 100, dtype=object))
    refused("fit b.npz -o p", "'labels' has the dtype object")
    np.savez("b.npz", logits=rows.logits, labels=np.eye(4)[rows.labels])
    run("fit b.npz -o p")
    assert ts.load("p").rule.threshold == expected


def test_a_risk_alone_gives_certified_top_1_answers(run):
    logits = 4 * torch.randn(3000, 5)
    ts.Outputs(logits=logits, labels=draw(logits.softmax(1))).save("a.npz")
    assert "with 95% confidence" in run("fit a.npz --risk 0.05 -o p")
    classifier = ts.load("p")
    assert (classifier.rule.k, classifier.loss, classifier.summary.risk) == (1, "top1", 0.05)
    assert "with 99% confidence" in run("fit a.npz --risk 0.05 --delta 0.01 -o p")
    run("fit a.npz --risk 0.05 --alpha 0.2 -o p")
    assert (ts.load("p").summary.coverage, ts.load("p").summary.risk) == (0.8, 0.05)
    assert ts.load("p").rule.by == "accepted"


def test_a_tree_tells_names_apart_and_names_nodes(run, refused):
    Path("classes.txt").write_text("bird/crane\nbird/owl\nmachine/crane\nmachine/tank\n")
    Path("allowed.txt").write_text("\ufeffbird/crane\r\n Owl \r\n\r\n", "utf-8")
    np.save("a.npy", [[5, 5, 0, 0], [0, 0, 9, 1]])
    run("fit a.npy -o p --classes classes.txt --set 'rule={type=\"rewards.Linear\", cost=0.2}'")
    found = lines(run("predict p a.npy --nodes"))
    assert [(x["names"], x["nodes"]) for x in found] == [
        (["bird/crane", "owl"], ["bird"]),
        (["machine/crane"],) * 2,
    ]
    assert lines(run("predict p a.npy --allowed allowed.txt"))[1]["classes"] == [0, 1]
    run(
        "fit a.npy -o p --classes classes.txt --set 'rule={type=\"rewards.TopK\", k=3}' --allowed allowed.txt"
    )
    assert lines(run("predict p a.npy"))[1]["classes"] == [0, 1]
    for text, message in [("1\n0\n1\n1", "as a mask does"), ("3,0", "one label or two")]:
        Path("allowed.txt").write_text(text)
        refused("predict p a.npy --allowed allowed.txt", message)
    Path("allowed.json").write_text('{"owl": true, "tank": false}')
    refused("predict p a.npy --allowed allowed.json", "must hold a list")
    Path("allowed.txt").write_text("crane")
    refused("predict p a.npy --allowed allowed.txt", "'crane' fits the classes 0 (crane) and 2 (crane)")

"""The shapes in which tools write scores. Each holds the same rows, and must give the same `Outputs`."""

import csv
import io
import json
from decimal import Decimal
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import torchsets as ts
from cli.test_tables import lines

pytestmark = pytest.mark.usefixtures("in_tmp")

NAMES = ["cat", "dog", "fox", "sea owl"]
DRAWS = torch.Generator().manual_seed(0)
LOGITS = (2 * torch.randn(200, 4, dtype=torch.float64, generator=DRAWS)).round(decimals=6)
PROBS = LOGITS.softmax(1).round(decimals=9)
LABELS = torch.multinomial(PROBS, 1, generator=DRAWS)[:, 0]
RANKED, RANKS = PROBS.sort(descending=True)
IDS, TRUTH = [f"img_{row:03}" for row in range(200)], [NAMES[y] for y in LABELS]
ANSWERS, LISTED = [NAMES[k] for k in RANKS[:, 0]], [[NAMES[k] for k in row] for row in RANKS]
NOISE = torch.rand(200, generator=DRAWS).numpy()


def wide(form="{}", values=PROBS, names=NAMES, **more):
    scores = {form.format(name): x for name, x in zip(names, values.T.numpy(), strict=True)}
    return pd.DataFrame({"id": IDS} | scores | (more or {"label": TRUTH}))


def long(k=4, rows=slice(None)):
    entries = zip(IDS[rows], LISTED[rows], RANKED[rows].tolist(), TRUTH[rows], strict=True)
    cells = [(i, x, p, y) for i, names, ps, y in entries for x, p in zip(names[:k], ps[:k], strict=True)]
    return pd.DataFrame(cells, columns=["id", "class", "score", "label"])


def ranks(classes, scores, start=0):
    columns = {classes.format(at + start): [row[at] for row in LISTED] for at in range(4)}
    return pd.DataFrame({"id": IDS} | columns | {scores.format(at + start): RANKED[:, at] for at in range(4)})


def records(k=4, **row):
    return [
        {"id": i, "label": y} | {key: make(names[:k], ps[:k]) for key, make in row.items()}
        for i, y, names, ps in zip(IDS, TRUTH, LISTED, RANKED.tolist(), strict=True)
    ]


def confidence():
    return pd.DataFrame({"id": IDS, "prediction": ANSWERS, "confidence": RANKED[:, 0], "label": TRUTH})


def saved(table, name="a.csv"):
    table.to_csv(name, index=False)
    return name


def assert_clean(rows, ids=IDS):
    assert rows.classes == tuple(NAMES) and rows.form is None and list(rows.ids) == ids
    assert torch.allclose(rows.probs, PROBS, rtol=0, atol=1e-12) and torch.equal(rows.labels, LABELS)


def lac(**more):
    return ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.2), **{"outputs": "probs"} | more)


TABLES = {
    "clean": wide(),
    "a prefix, with the truth and the prediction": wide("p_{}", Y=TRUTH, Y_hat=ANSWERS),
    "a prefix, and numbers for both": wide("prob.{}", y_true=LABELS, y_pred=RANKS[:, 0], loss=NOISE),
    "a prefix of any word": wide("head2_{}", ground_truth=TRUTH, latency=NOISE),
    "a suffix": wide("{}_score", target=TRUTH),
    "brackets": wide("P({})", TrueLabel=TRUTH),
    "tidymodels": wide(".pred_{}", truth=TRUTH, **{".pred_class": ANSWERS}),
    "a confidence beside the classes": wide(label=TRUTH, prediction=ANSWERS, confidence=RANKED[:, 0]),
    "the label by number and by name": wide(label=LABELS, label_name=TRUTH),
    "the truth under class": wide(**{"class": TRUTH}),
    "a line for each id and class": long(),
    "those lines by class": long().sort_values("class", kind="stable"),
    "those with other names": long().set_axis(["image_id", "label", "prob", "true_label"], axis=1),
    "ranks": ranks("class_{}", "prob_{}").assign(label=TRUTH),
    "ranks from 1": ranks("top{}", "top{}_score", 1).assign(label=TRUTH),
    "lists": pd.DataFrame(records(classes=lambda names, ps: names, scores=lambda names, ps: ps)),
    "lists with other names": pd.DataFrame(
        records(top4=lambda names, ps: names, top4_probs=lambda _, ps: ps)
    ),
    "the truth under y_test, and R's index": wide(y_test=TRUTH, rowIndex=range(200, 0, -1)),
    "pairs": pd.DataFrame(
        records(top_k=lambda *x: [{"label": name, "score": p} for name, p in zip(*x, strict=True)])
    ),
}


@pytest.mark.parametrize("shape", TABLES)
def test_a_file_and_its_frame_read_as_the_clean_table(shape):
    table = TABLES[shape]
    of_polars = pl.DataFrame(table.to_dict("list"))
    of_polars.write_parquet("a*.parquet")
    of_polars.head(9).write_parquet("ab.parquet")
    table.to_json("a.json", orient="records", double_precision=12)
    indexed = table.set_index(table.columns[0])
    for source in (saved(table), "a*.parquet", "a.json", table, indexed, of_polars):
        assert_clean(ts.Outputs.load(source))
    assert_clean(ts.Outputs(probs=table))
    assert lac().calibrate(table).rule.threshold == pytest.approx(lac().calibrate(wide()).rule.threshold)


@pytest.mark.parametrize("shape", TABLES)
def test_a_few_rows_are_matched_to_a_classifier(shape):
    classifier, table = lac(classes=NAMES[::-1]).calibrate(wide()), TABLES[shape]
    one = table[table.iloc[:, 0] == IDS[3]]
    expected = classifier(PROBS[3:4].flip(1))
    for rows in (one, ts.Outputs.load(saved(one), classes=NAMES[::-1], label_order="columns")):
        if "number" not in shape or not isinstance(rows, pd.DataFrame):
            assert torch.allclose(classifier(rows).probs, expected.probs)


LISTS = records(classes=lambda names, ps: names, scores=lambda names, ps: ps)
DOCUMENTS = {
    "lines": "\n".join(map(json.dumps, LISTS)),
    "under a key": json.dumps({"model": "v2", "tags": ["a"], "predictions": LISTS}, indent=1),
    "within each row": json.dumps(
        {"data": {"rows": records(result=lambda names, ps: {"labels": names, "probs": ps})}}
    ),
    "an object of scores": json.dumps(records(scores=lambda *x: dict(zip(*x, strict=True)))),
    "pairs as lists": json.dumps(records(predictions=lambda *x: list(zip(*x, strict=True)))),
    "columns": json.dumps(wide().to_dict("list")),
    "split by pandas": wide().to_json(orient="split", double_precision=12),
    "columns as pandas writes them": wide().to_json(double_precision=12),
}


@pytest.mark.parametrize("shape", DOCUMENTS)
def test_json(shape):
    Path("a.json").write_text(DOCUMENTS[shape], "utf-8-sig")
    assert_clean(ts.Outputs.load("a.json"))


def test_json_without_labels():
    pairs = [
        row["x"] for row in records(x=lambda *x: [{"label": k, "score": p} for k, p in zip(*x, strict=True)])
    ]
    for data, count in [
        (pairs, 200),
        (dict(zip(IDS, pairs, strict=True)), 200),
        (pairs[0], 1),
        (LISTS[0], 1),
    ]:
        Path("a.json").write_text(json.dumps(data))
        assert torch.equal(ts.Outputs.load("a.json", classes=NAMES).probs, PROBS[:count])
    for text, message in [("[{", "not JSON"), ("3", "a list of rows"), ("[]", "no rows")]:
        Path("a.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            ts.Outputs.load("a.json")


def test_numbers_in_the_header_are_labels():
    order = [2, 0, 3, 1]
    for form in ("{}", "prob_{}", "class_{}", "p{}"):
        table = wide(form, PROBS[:, order], order, label=LABELS)
        for rows in (ts.Outputs.load(saved(table)), ts.Outputs.load(table, classes=NAMES)):
            assert torch.equal(rows.probs, PROBS) and torch.equal(rows.labels, LABELS)
    for form, labels in product(("p_{}", "V{}"), (LABELS, LABELS + 1)):
        assert torch.equal(ts.Outputs.load(wide(form, names="1234", label=labels)).labels, LABELS)
    for names in ([0.0, 1.0, 2.0, 3.0], [-1, 0, 1, 2]):
        table = wide(names=names, y=[names[y] for y in LABELS]).drop(columns="id")
        assert torch.equal(ts.Outputs.load(saved(table)).labels, LABELS)


@pytest.mark.parametrize("classes", ["index", "class_ids", "topk_indices"])
def test_a_list_of_class_numbers_says_whose_the_scores_are(classes):
    table = pd.DataFrame({"filename": IDS, classes: RANKS.tolist(), "prob": RANKED.tolist(), "label": LABELS})
    for source in (table, saved(table)):
        assert_clean(ts.Outputs.load(source, classes=NAMES))
    with pytest.raises(ValueError, match="ranks, not classes"):
        ts.Outputs.load(table.drop(columns=classes))


def test_a_ranking_beside_whole_rows_of_scores():
    table = pd.DataFrame({"id": IDS, "probs": PROBS.tolist(), "label": LABELS})
    assert_clean(ts.Outputs.load(table.assign(top2=RANKS[:, :2].tolist()), classes=NAMES))
    with pytest.raises(ValueError, match="do not fall; say --ignore-column topk_indices"):
        ts.Outputs.load(table.assign(topk_indices=RANKS.tolist()))


def test_what_timm_and_hugging_face_write():
    table = pd.DataFrame({"filename": IDS, "index": RANKS[:, 0], "prob": RANKED[:, 0], "label": LABELS})
    for part in (table, table[:1]):
        rows = ts.Outputs.load(saved(part), classes=NAMES)
        assert rows.form == "top 1" and torch.equal(rows.probs.argmax(1), RANKS[: len(part), 0])
        assert torch.equal(rows.labels, LABELS[: len(part)])
    table = pd.DataFrame({"predictions": PROBS.tolist(), "label_ids": LABELS})
    assert torch.equal(ts.Outputs.load(table).labels, LABELS)
    pairs = [[{"label": f"LABEL_{k}", "score": row[k]} for k in (3, 1, 0, 2)] for row in PROBS.tolist()]
    rows = ts.Outputs.load(table.assign(predictions=pairs))
    assert torch.equal(rows.probs, PROBS) and torch.equal(rows.labels, LABELS)
    boxes = [[{"label": x, "score": 0.9, "box": {"xmin": 1}}] for x in ANSWERS]
    with pytest.raises(ValueError, match="needs a column of numbers"):
        ts.Outputs.load(pd.DataFrame({"id": IDS, "predictions": boxes}))


def test_what_pandas_does_to_a_table():
    lists = pd.DataFrame({"class": LISTED, "score": RANKED.tolist(), "truth": TRUTH})
    grouped = pd.concat({"prob": wide()[NAMES], "true": wide()[["label"]]}, axis=1)
    for table in (lists.explode(["class", "score"]), grouped):
        rows = ts.Outputs.load(table)
        assert torch.equal(rows.probs, PROBS) and torch.equal(rows.labels, LABELS)
    by_id, by_number = wide().set_index("id"), wide()[::-1]
    assert_clean(ts.Outputs.load(by_id[NAMES], labels=by_id.label[::-1]))
    assert torch.equal(ts.Outputs.load(by_number[NAMES], labels=by_number.label).labels, LABELS.flip(0))
    with pytest.raises(ValueError, match="the same rows in different orders"):
        ts.Outputs.load(by_number[NAMES], labels=by_number.label.sort_index())


def test_a_prefix_stays_where_the_labels_or_the_classes_have_it():
    names = tuple(f"iris_{x}" for x in "abcd")
    assert ts.Outputs.load(wide(names=names, label=[names[y] for y in LABELS])).classes == names
    unlabelled = ts.Outputs.load(wide(names=names[::-1], values=PROBS.flip(1), note="x"))
    assert torch.equal(lac(classes=names).calibrate(wide(names=names, label=LABELS))(unlabelled).probs, PROBS)
    for names in (("goal", "score", "conf", "foul"), ("[PAD]", "[1,2]-diol", "a", "b")):
        assert ts.Outputs.load(wide(names=names, label=[names[y] for y in LABELS])).classes == names
    germs = ("P. aeruginosa", "P. mirabilis", "E. coli", "y")
    assert ts.Outputs.load(wide(values=LOGITS, names=germs, label=LABELS)).classes == germs


def test_two_readings_are_refused_with_the_option_for_each(run, refused):
    saved(pd.concat([wide("prob_{}"), wide("logit_{}", LOGITS).iloc[:, 1:5]], axis=1))
    refused("fit a.csv -o p", "--scores prob_ or --scores logit_")
    run("fit a.csv -o p --scores logit_")
    assert ts.load("p").outputs == "logits" and len(lines(run("predict p a.csv"))) == 200
    saved(wide(label=ANSWERS, true_label=TRUTH))
    refused("fit a.csv -o p", "--label-column label or --label-column true_label")
    run(f"fit {saved(wide())} -o p")
    expected = run("evaluate p a.csv --json")
    for order, labels in [("columns", 3 - LABELS), ("classes", LABELS)]:
        table = wide(values=PROBS.flip(1), names=NAMES[::-1], label=labels)
        refused(
            f"evaluate p {saved(table)}",
            "--label-order columns if 0 is the first column of scores, or --label",
        )
        assert run(f"evaluate p a.csv --json --label-order {order}") == expected
        assert (
            ts.load("p").evaluate(ts.Outputs.load(table, label_order=order)).coverage
            == json.loads(expected)["coverage"]
        )


@pytest.mark.parametrize("values", [LOGITS, PROBS, PROBS.log()], ids=["logits", "probs", "log-probs"])
@pytest.mark.parametrize("extra", [3 * NOISE, NOISE / 500, 4 * NOISE - 5], ids=["large", "small", "negative"])
@pytest.mark.parametrize("labels", [TRUTH, LABELS], ids=["names", "numbers"])
def test_a_column_of_other_numbers_is_no_class(values, extra, labels):
    table = wide(values=values, latency=extra, label=labels)
    with pytest.raises(ValueError, match="the columns latency .* --ignore-column"):
        ts.Outputs.load(table)
    for way in ({"ignore_columns": ["latency"]}, {"classes": NAMES}):
        assert ts.Outputs.load(table, **way).classes == tuple(NAMES)


def test_classes_that_are_too_rare_to_have_a_label():
    logits = 2 * torch.randn(200, 100, generator=DRAWS)
    names, labels = [f"k{a}{b}" for a in "abcdefghij" for b in "abcdefghij"], logits.argmax(1)
    table = wide(values=logits, names=names, label=labels)
    assert len(labels.unique()) < 100 == len(ts.Outputs.load(table).classes)
    with pytest.raises(ValueError, match="the columns age are named by no label"):
        ts.Outputs.load(table.assign(age=20 + 50 * NOISE))
    few = wide(values=LOGITS, label=LABELS)[(LABELS < 3).numpy()]
    with pytest.raises(ValueError, match="sea owl are named by no label"):
        ts.Outputs.load(few)
    assert ts.Outputs.load(few, trust=["columns"]).classes == tuple(NAMES)


def test_ranks_are_no_classes(run, refused):
    run(f"fit {saved(wide('prob_{}', names='0123', label=LABELS))} -o p")
    saved(wide("prob_{}", RANKED, "0123", label=LABELS))
    for command in ("fit a.csv -o q", "predict p a.csv"):
        refused(command, "these columns are ranks")
    hot = {f"label_{k}": (k == LABELS).int() for k in range(4)}
    assert torch.equal(ts.Outputs.load(wide("prob_{}", names="0123", **hot)).probs, PROBS)
    rare = torch.tensor(NOISE / 5)
    assert len(ts.Outputs.load(wide("p{}", torch.stack([1 - rare, rare], 1), "01", label=rare > 0.18))) == 200


def test_a_class_that_is_not_listed_has_the_probability_0(run, refused):
    rows = ts.Outputs.load(saved(long(2)))
    expected = PROBS.where(RANKED[:, 1:2] <= PROBS, 0)
    assert rows.form == "top 2" and torch.allclose(rows.probs, expected / expected.sum(1, keepdim=True))
    rows.save("rows.npz")
    run("fit rows.npz -o p --alpha 0.3")
    found = lines(run("predict p a.csv"))
    one = ts.Outputs.load(long(2, slice(1)).drop(columns="label"))
    assert len(one.classes) == 2 and ts.load("p")(one).names() == [found[0]["names"]]
    for other in (long(3), wide()):
        refused(f"predict p {saved(other)}", "was calibrated on the top 2 scores")
    run("fit a.csv -o p")
    refused(f"predict p {saved(long(2))}", "these rows have the top 2 scores")
    refused(f"predict p {saved(long(2).replace('fox', 'elk'))}", "'elk' fits no class")
    above = long().query("score > 0.1")
    run(f"fit {saved(above)} -o p --alpha 0.3")
    assert len(lines(run(f"predict p {saved(above[above.id == IDS[0]])}"))) == 1


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([long(), long()[:1].assign(score=0.01)]), "two scores for the class"),
        (long().assign(label=["cat", "dog"] * 400), "the id 'img_000' has the two labels"),
        (long().assign(label=np.repeat(LABELS.numpy(), 4)), "in label order with --classes"),
        (pd.concat([long()[:4].replace("dog", "DOG"), long()[4:]]), "lists both 'DOG' and 'dog'"),
        (long().rename(columns={"id": "slide"}), "--id-column slide"),
        (confidence().assign(confidence=100 * RANKED[:, 0]), "a probability from 0 to 1"),
        (wide(values=LOGITS.sigmoid()), "multilabel_probs.* --trust logits"),
        (wide(values=(LOGITS - 9).sigmoid()), "multilabel_probs"),
        (wide().drop(columns=["cat", "label"]), "a class's column is missing"),
    ],
)
def test_refusals(table, message):
    with pytest.raises(ValueError, match=message):
        ts.Outputs.load(table)


def test_the_top_class_and_its_confidence_are_enough_for_a_risk(run, refused):
    run(f"fit {saved(wide(), 'whole.csv')} --risk 0.35 -o whole")
    expected = [(x["names"], x["accepted"]) for x in lines(run("predict whole whole.csv"))]
    assert 20 < sum(accepted for _, accepted in expected) < 200
    for table, more in [
        (confidence(), "--auto"),
        (confidence().rename(columns={"label": "truth", "prediction": "label", "confidence": "score"}), ""),
        (confidence().assign(latency=NOISE, loss=NOISE**2), ""),
    ]:
        assert "with 95% confidence" in run(f"fit {saved(table)} --risk 0.35 -o p {more}")
        # Rounding may move the row that set the threshold.
        for command, moved in {
            "predict p a.csv": 0,
            "predict whole a.csv": 1,
            "predict p whole.csv": 1,
        }.items():
            found = [(x["names"], x["accepted"]) for x in lines(run(command))]
            assert sum(x != y for x, y in zip(found, expected, strict=True)) <= moved
    assert json.loads(run("evaluate p a.csv --json"))["nll"] is None
    for options in ("", "--alpha 0.1 --risk 0.35", "--auto", "--risk 0.35 --set temperature=2"):
        refused(f"fit a.csv -o q {options}", "only the top class and its confidence")
    run("fit whole.csv -o sets")
    refused("predict sets a.csv", "only the top class and its confidence")
    unsure = confidence()[:2].assign(confidence=0.1).drop(columns="label").assign(prediction=["fox", "dog"])
    assert ts.load("p")(ts.Outputs.load(unsure)).names() == [["fox"], ["dog"]]


def test_one_score_for_two_classes():
    p = PROBS[:, :2].sum(1)
    is_pet, both = (LABELS < 2).numpy(), torch.stack([1 - p, p], 1)
    named = np.where(is_pet, "pet", "wild")
    for columns, options in [
        ({"y_score": p, "y_true": is_pet}, {}),
        ({"prediction": p, "target": is_pet}, {}),
        ({"score": p, "y": 2 * is_pet - 1}, {}),
        ({"p_false": 1 - p, "label": is_pet}, {}),
        ({"prob_negative": 1 - p, "label": 1 * is_pet}, {}),
        ({"p_pet": p, "label": named}, {}),
        ({"p_wild": 1 - p, "label": named}, {"classes": ["wild", "pet"]}),
        ({"logit": p.logit(), "label": named}, {"classes": ["wild", "pet"]}),
    ]:
        rows = ts.Outputs.load(saved(pd.DataFrame(columns)), **options)
        found = rows.probs if rows.logits is None else rows.logits.softmax(1)
        assert torch.allclose(found, both) and rows.labels.tolist() == is_pet.tolist()
    with pytest.raises(ValueError, match="does not say which of pet, wild"):
        ts.Outputs.load(pd.DataFrame({"score": p, "label": named}))
    for cut in (0.5, 0.3, 1):
        with pytest.raises(ValueError, match="--ignore-column y_pred.* --prediction-column y_pred"):
            ts.Outputs.load(pd.DataFrame({"y_pred": p > cut, "y_prob": p, "y_true": is_pet}))


@pytest.mark.parametrize("middle", [0.25, 0.0], ids=["CLIP", "SigLIP"])
def test_similarities_get_a_temperature(middle, run, refused):
    run(f"fit {saved(wide(values=middle + LOGITS / 110))} -o p")
    assert "similarities for 4 classes" in run.output.err
    assert 0.005 < ts.load("p").summary.temperature < 0.02
    sizes = [len(x["names"]) for x in lines(run("predict p a.csv"))]
    assert len(lines(run(f"predict p {saved(wide(values=middle + LOGITS / 110)[:1], 'one.csv')}"))) == 1
    assert ts.auto(None, pd.read_csv("a.csv"), alpha=0.1).summary.temperature < 0.02
    refused(f"predict p {saved(wide(values=LOGITS), 'b.csv')}", "was calibrated on similarities")
    run("fit b.csv -o q")
    exact = [len(x["names"]) for x in lines(run("predict q b.csv"))]
    assert np.mean(sizes) == pytest.approx(np.mean(exact), abs=0.15)
    if middle:
        refused("predict q a.csv", "these rows have similarities")
    run(f"fit {saved(wide(values=0.7 + LOGITS / 50))} -o p --trust logits")
    assert len(lines(run("predict p a.csv"))) == 200 and ts.load("p").summary.temperature < 0.05


def test_what_parquet_can_hold():
    columns = {
        name: [Decimal(f"{x:.9f}") for x in p] for name, p in zip(NAMES, PROBS.T.tolist(), strict=True)
    }
    ids, vectors = [bytes([255, row]) for row in range(200)], torch.randn(200, 3, generator=DRAWS)
    table = pl.DataFrame({"id": ids, **columns, "embedding": vectors.tolist(), "label": TRUTH})
    Path("label=cat").mkdir()
    table.write_parquet("label=cat/a.parquet")
    for source in ("label=cat/a.parquet", table):
        assert_clean(rows := ts.Outputs.load(source), [x.hex() for x in ids])
        assert torch.equal(rows.features.float(), vectors)
    pl.DataFrame(
        {"logits": LOGITS[:, :2].numpy(), "label": (LABELS > 1).numpy(), "age": NOISE}
    ).write_parquet("b.parquet")
    rows = ts.Outputs.load("b.parquet")
    assert torch.equal(rows.logits, LOGITS[:, :2]) and torch.equal(rows.labels, (LABELS > 1).long())


def test_tables_without_a_header_and_numeric_ids():
    np.savetxt("a.csv", np.column_stack([np.arange(200), PROBS]), delimiter=",")
    wide().iloc[:, 1:5].to_csv("b.csv", header=False)
    wide().iloc[:, 1:5].to_csv("c.csv", index=False, sep=";", decimal=",")
    wide().iloc[:, 1:5].to_csv("d.csv", index=False, sep="\t", decimal=",", header=False)
    for name in ("a.csv", "b.csv", "c.csv", "d.csv"):
        assert torch.equal(ts.Outputs.load(name).probs, PROBS)
    wide().to_csv("a.csv", header=False, index=False)
    assert_clean(ts.Outputs.load("a.csv", label_column="6", classes=NAMES))
    table = wide().assign(id=range(-7, 193))
    for source in (table, saved(table), table.astype({"id": float})):
        assert_clean(ts.Outputs.load(source), list(map(str, table.id)))
    np.save("z.npy", LOGITS)
    assert torch.equal(ts.Outputs.load("z.npy", labels=TRUTH, classes=NAMES).labels, LABELS)


SHUFFLED = wide()[["id", "label"]].sample(frac=1, random_state=0)
LABEL_TABLES = {
    "in another order": SHUFFLED,
    "with a row twice": pd.concat([SHUFFLED, SHUFFLED[:3]]),
    "under other names": SHUFFLED.set_axis(["image", "breed"], axis=1),
    "with paths": SHUFFLED.assign(id="C:\\photos\\" + SHUFFLED.id + ".JPG").rename(columns={"id": "path"}),
    "beside the ids of patients": SHUFFLED.assign(patient_id=7)
    .rename(columns={"id": "image_id"})
    .iloc[:, ::-1],
    "one-hot": pd.get_dummies(SHUFFLED, "", "", columns=["label"], dtype=float),
    "without ids": wide()[["label"]],
}


@pytest.mark.parametrize("shape", LABEL_TABLES)
def test_labels_in_a_table_of_their_own(shape):
    table, scores = LABEL_TABLES[shape], saved(wide().drop(columns="label"))
    table.to_csv("indexed.csv")
    for labels in (table, saved(table, "b.csv"), "indexed.csv"):
        assert_clean(ts.Outputs.load(scores, labels=labels))


def test_labels_that_do_not_join(run, refused):
    command = f"fit {saved(wide().drop(columns='label'))} -o p --labels b.csv"
    SHUFFLED.to_csv("b.csv", header=False, index=False)
    run(command)
    assert "in b.csv, " in run.output.err
    for table, message in [
        (SHUFFLED[SHUFFLED.id != "img_007"], "no label for 1 of the ids of the scores: img_007"),
        (
            pd.concat([SHUFFLED, SHUFFLED[:1].assign(label="elk")]),
            f"two labels or units for the ids {SHUFFLED.id.iloc[0]}",
        ),
        (pd.concat([SHUFFLED.assign(id=f"{x}/" + SHUFFLED.id) for x in "ab"]), "a/img_000, b/img_000 apart"),
        (SHUFFLED[["label"]][1:], "199 labels for the 200 rows"),
        (SHUFFLED.set_axis(["id", "a"], axis=1).assign(b="x"), "name that one with --label-column"),
    ]:
        saved(table, "b.csv")
        refused(command, message)
    saved(pd.concat([SHUFFLED, SHUFFLED[:1].assign(id="other")]), "b.csv")
    run(command)
    assert "1 ids that the scores lacks: other" in run.output.err
    ts.Outputs(probs=PROBS, paths=[f"/photos/{x}.jpg" for x in IDS], classes=NAMES).save("rows.npz")
    assert torch.equal(ts.Outputs.load("rows.npz", labels=SHUFFLED).labels, LABELS)


def test_a_log_in_which_only_some_rows_have_labels(run, refused):
    run(f"fit {saved(wide()[:100])} -o p")
    log = wide(label=[y if row % 4 else "" for row, y in enumerate(TRUTH)])[100:]
    refused(f"evaluate p {saved(log)}", "row 0 has no label")
    found = json.loads(run("monitor p a.csv --state s --json"))
    assert (found["rows"], found["labelled_rows"]) == (100, 75)


def test_what_predict_writes_is_read_back(run):
    names, ids = ["a|b", "=1+1", "'=x", '5" nail'], ["-7", "+cmd", "'@x", "-2+3", *IDS[4:]]
    ts.Outputs(probs=PROBS, labels=LABELS, classes=names, ids=ids).save("rows.npz")
    run("fit rows.npz -o p --set rule.non_empty=true")
    Path("sets.csv").write_text(text := run("predict p rows.npz --format csv"), "utf-8")
    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
    assert [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))] == ["-7"]
    Path("sets.jsonl").write_text(text := run("predict p rows.npz"))
    for rows in map(ts.Outputs.load, ("sets.csv", "sets.jsonl")):
        found = [{rows.classes[k] for k in row.nonzero()} for row in rows.probs]
        assert list(rows.ids) == ids and found == [set(x["names"]) for x in lines(text)]

"""The exported file, and the log of its answers. Exports are slow, so most tests share one."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

import torchsets as ts
from samples import honest, telling
from torchsets import heads, rewards, scores
from torchsets.assessment._logged import predictor_digest
from torchsets.storage import _export

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]

TREE = ts.Taxonomy.from_paths(["bird/owl", "fish/cod", "bird/crow", "fish/eel", "bug/ant", "bug/bée"])
STORED = Path(__file__).parents[1] / "stored"


class Service:
    """A predictor that answers in a tree, its file, and new rows with what the file answers for them."""

    def __init__(self, folder):
        rule, shortlist = ts.Coarse(rewards.Node(TREE), 0.15), ts.Conformal(scores.LAC(), 0.1)
        self.classifier = ts.SetClassifier(None, rule, shortlist=shortlist, temperature=1.2, progress=False)
        self.predictor, self.file, self.rows = folder / "p", folder / "p.onnx", honest(600)
        ts.save(self.classifier.fit(honest(3000)), self.predictor)
        self.checked = ts.export(self.classifier, self.file)
        self.session = onnxruntime.InferenceSession(self.file)
        self.about = self.session.get_modelmeta().custom_metadata_map
        self.labels = [TREE.names[label] for label in self.rows.labels]

    def answer(self, logits):
        names = [x.name for x in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, {"logits": logits.numpy()}), strict=True))

    def log(self, logits=None):
        found = self.answer(self.rows.logits if logits is None else logits)
        log = pd.DataFrame({name: x.tolist() for name, x in found.items()})
        return log.assign(predictor=self.about["predictor"], id=[f"r{x}" for x in log.index], latency=0.25)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return Service(tmp_path_factory.mktemp("service"))


@pytest.fixture
def without_exporting(service, monkeypatch):
    monkeypatch.setattr(_export, "as_onnx", lambda *_: service.file.read_bytes())


def test_the_file_answers_as_the_classifier_does_and_names_its_answers(service):
    found, expected = service.answer(service.rows.logits), service.classifier(service.rows)
    assert service.checked == {"inputs": ["logits"], "outputs": list(found), "rows": 200, "agreed": 200}
    torch.testing.assert_close(
        {name: torch.from_numpy(x) for name, x in found.items()},
        {name: x for name, x in expected.to_dict().items() if name != "classes"},
    )
    classes, groups, tree = (json.loads(service.about[key]) for key in ("classes", "groups", "tree"))
    labels = [mask.nonzero()[0].tolist() for mask in found["mask"]]
    names = [
        groups.get(str(x)) or classes[x[0]] for x, flag in zip(labels, found["accepted"], strict=True) if flag
    ]
    assert service.about["answer"] == "set" and {"bird", "bée"} <= set(names) and tree[0] == ["bird", "owl"]
    assert names == list(filter(None, service.classifier.answers(expected)))
    assert json.loads(service.about["guarantees"]) == [x.text for x in service.classifier.guarantees]
    assert str(Path(ts.__file__).parent).encode() not in service.file.read_bytes()


def test_a_bad_row_gets_no_answer_and_spoils_no_other(service):
    logits = torch.tensor([[30.0, 0, 0, 0, 0, 0]]).repeat(7, 1)
    logits[0, 1], logits[1, 1], logits[2], logits[5, 1] = math.nan, math.inf, -math.inf, -math.inf
    logits[3], logits[4] = logits[3].softmax(0), torch.tensor([0.97, 0.01, 0, 0, 0, 0])
    found = service.answer(logits)
    assert found["accepted"].tolist() == [False] * 5 + [True] * 2
    assert found["mask"].sum(1).tolist() == [6] * 5 + [1] * 2
    assert np.allclose(found["probs"][:5], 1 / 6) and (found["uncertainty"][:5] > 1e38).all()


def test_the_command_checks_on_the_users_rows_and_replaces_only_an_export(
    service, without_exporting, run, refused
):
    service.rows.save("rows.npz")
    for _ in range(2):
        said = run(f"export {service.predictor} rows.npz -o p.onnx")
    assert "600 of 600 rows" in said and service.classifier.guarantees[0].text in said
    Path("model.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    refused(f"export {service.predictor} -o model.onnx", "would be lost")


def test_a_file_that_disagrees_is_not_kept(without_exporting):
    other = ts.SetClassifier(None, rewards.TopK(1), temperature=1.2, progress=False)
    with pytest.raises(ValueError, match=r"differs from the classifier in .*mask.* on \d+ of 50 rows"):
        ts.export(other, "p.onnx", honest(50))
    assert not list(Path().iterdir())


def test_features_are_a_second_input():
    classifier = ts.SetClassifier(None, rewards.TopK(1), head=heads.Linear(), unknown=ts.Unknown(0.1))
    classifier.trainer, classifier.progress = ts.SeleTrainer(epochs=1, progress=False), False
    classifier.fit(rows := telling(400))
    with pytest.raises(ValueError, match="reads the model's features"):
        ts.export(classifier, "p.onnx")
    checked = ts.export(classifier, "p.onnx", rows)
    assert checked["inputs"] == ["logits", "features"] and checked["outputs"][-1] == "unknown"


def test_what_cannot_be_exported_is_refused_by_name():
    rows, lac = honest(200), scores.LAC()
    grouped = ts.Outputs(logits=rows.logits, labels=rows.labels, per_row={"group": torch.arange(200) % 2})
    mirroring = nn.Linear(3, 6)
    mirroring.preprocess = lambda image: torch.zeros(3)
    cases = {
        "OnlineConformal": ts.SetClassifier(None, ts.OnlineConformal(lac, 0.1)).calibrate(rows),
        r"values per row \['group'\]": ts.SetClassifier(None, ts.Conformal(lac, 0.1, by="group")).calibrate(
            grouped
        ),
        "the top 2 scores": ts.load(STORED / "lists_v1.safetensors"),
        "with views": ts.SetClassifier(None, rewards.TopK(1), views=ts.views.images(2)),
        "preprocessing": ts.SetClassifier(mirroring, rewards.TopK(1)),
        "search of TreeConstrained": ts.SetClassifier(None, rewards.TreeConstrained(TREE, 3, 2)),
    }
    for name, classifier in cases.items():
        with pytest.raises(ValueError, match=f"{name} cannot be exported"):
            ts.export(classifier, "p.onnx")
    with pytest.raises(ValueError, match="no .preprocess"):
        ts.export(ts.SetClassifier(nn.Linear(3, 6), rewards.TopK(1)), "p.onnx")
    with pytest.raises(ts.NotCalibratedError):
        ts.export(ts.SetClassifier(None, ts.Conformal(lac, 0.1)), "p.onnx", rows)


WRITERS = {
    "log.jsonl": lambda log, name: log.to_json(name, orient="records", lines=True),
    "log.csv": lambda log, name: log.to_csv(name),
    "log.parquet": lambda log, name: pl.DataFrame(log.to_dict("list")).write_parquet(name),
    "cells.csv": lambda log, name: log.map(lambda x: json.dumps(x, ensure_ascii=False).strip('"')).to_csv(
        name, index=False
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_log_is_evaluated_as_its_rows_would_be(name, service, run):
    log = service.log().assign(label=service.labels)
    WRITERS[name](log, name)
    log[["id", "label"]][::-1].to_csv("labels.csv", index=False)
    expected = service.classifier.evaluate(service.rows)
    for more in ("", "--labels labels.csv"):
        found = json.loads(run(f"evaluate {service.predictor} {name} --json {more}"))
        assert found["promises"] == expected.promises and found["levels"] == expected.levels
        for key in ("coverage", "accept_rate", "risk", "mean_loss", "mean_reward", "aurc"):
            assert found[key] == pytest.approx(expected[key], rel=1e-4)


def test_it_is_the_logged_answers_that_count(service):
    log = service.log().assign(label=service.rows.labels.numpy())
    log["mask"] = [x[1:] + x[:1] for x in log["mask"]]
    rows = ts.Outputs.load(log)
    assert service.classifier.evaluate(rows).verdict == "broken"
    assert ts.Monitor(service.classifier).update(rows).alarm
    assert not service.classifier.drift(rows[:300]).drifted


def test_a_growing_log_is_monitored_and_bad_inputs_sound(service, run):
    command, log = f"monitor {service.predictor} log.jsonl --state s --json", service.log()
    log["label"] = [x if row % 3 == 0 else None for row, x in enumerate(service.labels)]
    for rows in (300, 600):
        log[:rows].to_json("log.jsonl", orient="records", lines=True)
        found = json.loads(run(command))
        assert (found["rows"], found["labelled_rows"], found["alarm"]) == (rows, rows // 3, False)
    bad = service.log(honest(200).logits.softmax(1))
    bad.assign(id=[f"s{x}" for x in bad.index]).to_json("log.jsonl", orient="records", lines=True)
    with pytest.raises(SystemExit, match="3"):
        run(command)


def test_a_log_of_another_predictor_or_with_gaps_is_refused(service, refused):
    log = service.log()[:40]
    ts.save(ts.load(service.predictor, progress=False).fit(honest(3000)), "other")
    faults = {
        "lacks predictor": log.drop(columns="predictor"),
        "lacks mask": log.drop(columns="mask"),
        "2 predictors": log.assign(predictor=["a", "b"] * 20),
        "column 'accepted'": log.assign(accepted=[None, True] * 20),
        "true or false": log.assign(mask=log["probs"]),
        "this predictor is": log.assign(predictor=predictor_digest(ts.load("other"))),
    }
    for message, faulty in faults.items():
        faulty.to_json("log.jsonl", orient="records", lines=True)
        refused(f"monitor {service.predictor} log.jsonl --state s", message)
    refused(f"evaluate {service.predictor} log.jsonl", "this predictor is")
    refused("predict other log.jsonl", "a log of answers")
    refused("evaluate other log.jsonl --allowed some.txt", "--allowed cannot change")


def test_predictors_that_differ_only_in_their_costs_have_other_digests():
    rows, costs = honest(100), 1 - torch.eye(6)
    one, other, by_g = (
        ts.SetClassifier(None, rule).fit(rows)
        for rule in (
            rewards.CostMatrix(costs),
            rewards.CostMatrix(2 * costs),
            rewards.Additive(lambda m: m / 9),
        )
    )
    ts.save(by_g, "p")
    assert predictor_digest(one) != predictor_digest(other)
    assert predictor_digest(ts.load("p")) == predictor_digest(by_g)


def test_a_stored_log_is_still_known_as_its_predictors():
    classifier = ts.load(STORED / "coarse_v1.safetensors")
    assert classifier.evaluate(ts.Outputs.load(STORED / "log_v1.jsonl")).rows == 12

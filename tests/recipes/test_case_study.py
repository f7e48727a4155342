"""The case study's class model against refitting, its tables against the reward, and its reader."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_t

import case_study
import torchsets as ts
from torchsets import config

pytestmark = pytest.mark.slow

CONFIG = Path(__file__).parents[2] / "configs/case_study.toml"
CSV = "wing,kind,notch\n61.5,reed warbler,12\n-2e1,märsh,0.5\n"


def settings(*overrides):
    return config.settings(case_study.Settings, config.read(CONFIG, overrides))


def test_leave_one_out_equals_refitting():
    x, labels = torch.randn(17, 3).double() * torch.tensor([1e-3, 1, 1e3]), torch.arange(17) % 3
    found = case_study.leave_one_out(x, labels, list("abc"))
    x = x / torch.tensor([1e-3, 1, 1e3])  # SciPy would call the scaled covariances singular.
    for row in range(17):
        for label in range(3):
            rest = x[(labels == label) & (torch.arange(17) != row)].numpy()
            n = len(rest)
            t = multivariate_t(rest.mean(0), np.cov(rest.T) * (n - 1) * (n + 1) / (n * (n - 3)), df=n - 3)
            assert found[row, label].item() == pytest.approx(t.logpdf(x[row].numpy()), abs=1e-6)
    for bad, message in [(x[:12], "'a' has 4 rows"), (x[:, [0, 1, 1]], "follows from"), (x * 0, "constant")]:
        with pytest.raises(ValueError, match=message):
            case_study.leave_one_out(bad, labels[: len(bad)], list("abc"))


def test_the_tables_hold_for_the_reward_itself(tmp_path):
    case_study.main(settings(f"output='{tmp_path}'"))
    assert {path.name for path in tmp_path.iterdir()} == {"tables.txt", "ratio_0.5.png", "ratio_2.png"}
    lines = [
        line.split() for line in (tmp_path / "tables.txt").read_text().splitlines() if line.startswith("a/b")
    ]
    assert len(lines) == 24
    x, names = case_study.load(settings().data)
    labels = torch.tensor([int(name[-1]) for name in names])
    probs = case_study.leave_one_out(x, labels, list("abc")).softmax(1)

    def sets(b):
        return ts.rewards.Composite(ts.Taxonomy.from_blocks([0, 0, 1]), b / 2, b)(probs)

    assert lines[0][:5] == ["a/b", "=", "0.5", "flat", "R3"] and lines[12][3:5] == ["flat", "R1"]
    b = float(lines[0][5])
    assert ts.metrics.coverage(sets(0.99 * b), labels) >= 0.95 > ts.metrics.coverage(sets(1.01 * b), labels)
    failed = (sets(float(lines[12][5])) != torch.eye(3)[labels]).any(1).double().mean()
    assert lines[12][6] == f"({failed:.1%})"


def test_settings_that_do_not_fit_the_data():
    for override, message in [
        ("data.source=iris", "exactly one column named 'alcohol'"),
        ("classes=['a/class_0', 'b/class_1']", "each class of the data once"),
        ("real_prior=[1, 0, 1]", "3 numbers above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            case_study.cost_curves(settings(override))


def read(tmp_path, text, delimiter=","):
    (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    x, names = case_study.load(
        case_study.Measurements(str(tmp_path / "a.csv"), ["notch", "wing"], "kind", delimiter)
    )
    return x.tolist(), names


@pytest.mark.parametrize(
    "text", [CSV, "\ufeff" + CSV, CSV.replace("\n", "\r\n"), CSV.replace(",", " , "), "\n" + CSV + ",,\n\n"]
)
def test_files_as_users_save_them(tmp_path, text):
    assert read(tmp_path, text) == ([[12, 61.5], [0.5, -20]], ["reed warbler", "märsh"])
    assert read(tmp_path, text.replace(",", ";"), ";") == read(tmp_path, CSV)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace(",", ";"), "data.delimiter"),
        (CSV.replace("61.5", '"61,5"'), "line 2: '61,5' is not a number"),
        (CSV.replace("61.5", "61,5"), "line 2: expected 3 cells"),
        (CSV.replace("0.5", "NaN"), "line 3: 'NaN' is not a number"),
        (CSV.encode("utf-16"), "UTF-8"),
        ("", "column names"),
    ],
)
def test_bad_files(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)

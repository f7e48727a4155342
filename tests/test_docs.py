"""The Python in the README and in docs/ runs. Each page continues from the README's example."""

import re
from pathlib import Path

import pytest

from torchsets import multilabel, rewards

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text("utf-8")]


def run(page, names):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(compile(block, page.name, "exec"), names)
    return names


def test_every_reward_is_in_its_table():
    text = (ROOT / "docs/rewards.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(\w+)\(", text, re.MULTILINE)) == {*rewards.__all__, *multilabel.__all__} - {
        "Reward",
        "Conformal",
    }


def test_readme():
    names = run(ROOT / "README.md", {})
    assert names["sets"].evaluate(names["test"]).coverage == pytest.approx(0.95, abs=0.035)
    assert names["careful"].evaluate(names["test"]).risk == pytest.approx(0.03, abs=0.03)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, run(ROOT / "README.md", {}))

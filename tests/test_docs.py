"""The examples in the README, in docs/ and in docstrings run. Each page continues from the README's."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import torchsets as ts
from test_public import public
from torchsets import cli, multilabel, rewards

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text("utf-8")]
NAMES = dict(public(members=False))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page, names):
    """A block of TOML that starts with `# NAME` is that file."""
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    ):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "toml" and block.startswith("# "):
            Path(block.split()[1]).write_text(block)
        elif language == "sh":
            for command in re.findall(r"^torchsets ([^>\n]*)", block, re.MULTILINE):
                cli.main(command.split())
    return names


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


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
@pytest.mark.slow
def test_page(page):
    run(page, run(ROOT / "README.md", {}))


@pytest.mark.parametrize("name", NAMES)
def test_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(
        NAMES[name].__doc__, {"torch": torch, "ts": ts}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed

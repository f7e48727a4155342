"""The examples in the README, in docs/ and in docstrings run. Each page continues from the README's."""

import copy
import doctest
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch

import datafiles
import torchsets as ts
from samples import draw
from test_public import public
from torchsets import cli, multilabel, rewards

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text("utf-8")]
NAMES = dict(public(members=False))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def users_files(monkeypatch):
    """What the examples start from. A small random network stands in for the pretrained one."""
    for folder in ("photos/heldout", "photos/test"):
        datafiles.write_folder(Path(folder), ["bee", "Tiger", "n04389033"], 60)
    shutil.copytree("photos/test/bee", "new_photos")
    shutil.copy("new_photos/0.png", "one.jpg")
    probs = (5 * torch.randn(3000, 3)).softmax(1)
    table = pd.DataFrame(probs.numpy(), columns=["cat", "dog", "fox"])
    table.assign(label=table.columns[draw(probs).numpy()]).to_csv("scores.csv", index_label="id")
    network = timm.create_model("test_resnet")
    network.fc.bias.data[[292, 309, 847]] += 9
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: copy.deepcopy(network))


def run(page, names, commands=True):
    """A block of TOML that starts with `# NAME` is that file."""
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    ):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "toml" and block.startswith("# "):
            Path(block.split()[1]).write_text(block)
        elif language == "sh" and commands:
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


@pytest.mark.slow
def test_readme(users_files):
    names = run(ROOT / "README.md", {})
    assert names["sets"].evaluate(names["test"]).coverage == pytest.approx(0.95, abs=0.035)
    assert names["careful"].evaluate(names["test"]).risk == pytest.approx(0.03, abs=0.03)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_page(page, users_files):
    run(page, run(ROOT / "README.md", {}, commands=False))


@pytest.mark.parametrize("name", NAMES)
def test_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(
        NAMES[name].__doc__, {"torch": torch, "ts": ts}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed

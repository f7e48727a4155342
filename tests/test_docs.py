"""The examples in the README, in docs/ and in docstrings run, and the site builds.

Each page continues from the tutorial.
"""

import copy
import doctest
import re
import shutil
import subprocess
import sys
from contextlib import chdir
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
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8") and page != TUTORIAL
]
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
    Path("tree.txt").write_text("pet/cat\npet/dog\nwild/fox\n")
    Path("costs.csv").write_text(
        re.findall(r"```csv\n(.*?)```", (ROOT / "docs/rewards.md").read_text("utf-8"), re.S)[0]
    )
    network = timm.create_model("test_resnet")
    network.fc.bias.data[[292, 309, 847]] += 9
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: copy.deepcopy(network))


def test_each_shape_of_a_table_is_read():
    text = (ROOT / "docs/tables.md").read_text("utf-8")
    found = []
    for suffix, block in re.findall(r"^```(csv|json)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        Path(f"a.{suffix}").write_text(block)
        rows = ts.Outputs.load(f"a.{suffix}")
        assert rows.ids[0][0] == "a" and getattr(rows, rows.kind)[0].argmax() == rows.labels[0] == 0
        found.append(rows.form)
    assert found == [None, None, *["top 2"] * 4, "top 1", None, "similarities"]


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


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("tutorial")):
        return run(TUTORIAL, {})


def built(config, folder):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--config-file", config, "--site-dir", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_links_of_the_readme_lead_somewhere():
    for file, anchor in re.findall(
        r"\]\(([\w/.-]+)(?:#([\w-]+))?\)", (ROOT / "README.md").read_text("utf-8")
    ):
        assert (ROOT / file).is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / file).read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.slow
def test_the_site_builds_and_has_just_the_public_names(tmp_path):
    result = built(ROOT / "mkdocs.yml", tmp_path / "site")
    assert result.returncode == 0, result.stderr
    text = "".join(page.read_text("utf-8") for page in tmp_path.glob("site/api/*.html"))
    names, words = {name for name, _ in public()}, set(re.findall(r"\w+", re.sub("<[^>]*>", " ", text)))
    headings = set(re.findall(r'<h\d id="torchsets\.([\w.]+)"', text))
    assert set(NAMES) <= headings and {name.split(".")[-1] for name in names} <= words
    assert {name for name in headings - names - set(ts.__all__) if not name.startswith("torchmetrics")} == {
        "Outputs.__getitem__",
        "Prediction.cpu",
        "SetClassifier.train",
    }


@pytest.mark.parametrize("link", ["gone.md", "index.md#gone"])
@pytest.mark.slow
def test_a_broken_link_fails_the_site(link, tmp_path):
    Path("docs").mkdir()
    Path("docs/index.md").write_text(f"# Home\n\n[There]({link})\n")
    Path("mkdocs.yml").write_text(f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: [index.md]\n")
    result = built("mkdocs.yml", tmp_path / "site")
    assert result.returncode and f"'{link}'" in result.stderr


def test_every_reward_is_on_its_page():
    text = (ROOT / "docs/rewards.md").read_text("utf-8")
    named = set(re.findall(r"`(?:\w+\.)*(\w+)", text))
    assert {*rewards.__all__, *multilabel.__all__} - named == {"Reward"}


@pytest.mark.slow
def test_the_tutorial_comes_out_as_it_says(tutorial):
    careful = tutorial["careful"]
    assert tutorial["sets"].evaluate(tutorial["test"]).coverage == pytest.approx(0.95, abs=0.02)
    assert tutorial["result"].verdict == "kept" and tutorial["result"].accept_rate > 0.7
    assert careful.evaluate([(tutorial["noisy"], tutorial["truth"])]).verdict == "broken"
    assert tutorial["monitor"].alarm and not ts.Monitor(careful).update(tutorial["clean"]).alarm


@pytest.mark.filterwarnings("ignore:.*(many workers|available but not used)")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_page(page, tutorial, users_files):
    run(page, dict(tutorial))


@pytest.mark.parametrize("name", NAMES)
def test_docstring_example(name):
    if name == "export":
        pytest.importorskip("onnxruntime")
    example = doctest.DocTestParser().get_doctest(
        NAMES[name].__doc__, {"torch": torch, "ts": ts}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed

"""The built wheel, outside the checkout and without the extras."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import torchsets as ts
from samples import honest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
EXTRAS = [
    "matplotlib",
    "sklearn",
    "timm",
    "transformers",
    "onnx",
    "onnxscript",
    "onnxruntime",
    "polars",
    "pandas",
    "torchmetrics",
    "pytest",
]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment with the wheel. It borrows this one's dependencies, and cannot import the extras."""
    folder = tmp_path_factory.mktemp("install")
    for name in ("torchsets", "recipes", "configs", "tests"):
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "./source", cwd=folder, check=True)
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env", check=True)
    (wheel,) = folder.glob("*.whl")
    run(*pip, "--python", folder / "env", "install", "--no-deps", "--no-index", wheel, check=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    hidden = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))"
    (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{hidden}\n")
    return folder


def test_the_wheel_holds_the_package_alone(installed):
    names = zipfile.ZipFile(next(installed.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names} == {"torchsets", f"torchsets-{ts.__version__}.dist-info"}
    assert {"torchsets/py.typed", *(f"torchsets/report/page.{x}" for x in ("html", "css", "js"))} <= set(
        names
    )


def test_the_library_and_the_commands_work_without_extras(installed, monkeypatch):
    monkeypatch.chdir(installed)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    honest(200).save("rows.npz")
    python, command = (installed / "env/bin" / name for name in ("python", "torchsets"))
    assert "at least 90%" in run(command, "fit", "rows.npz", "-o", "p").stdout
    assert len(run(command, "predict", "p", "rows.npz").stdout.splitlines()) == 200
    assert json.loads(run(command, "evaluate", "p", "rows.npz", "--json").stdout)["coverage"] == 0.905
    result = run(python, "-c", "import torchsets as ts; print(ts.__file__); ts.plots.set_sizes([[1, 0]])")
    assert result.stdout.startswith(str(installed / "env")) and "pip install matplotlib" in result.stderr
    assert "pip install torchmetrics" in run(python, "-c", "import torchsets.torchmetrics").stderr
    Path("rows.csv").write_text("1.5,0,0,0,0,0\n")
    assert json.loads(run(command, "predict", "p", "rows.csv").stdout)["classes"][0] == 0
    assert "pip install timm" in run(command, "fit", ".", "--model", "timm:resnet18", "-o", "q").stderr
    result = run(python, "source/recipes/demo.py")
    assert result.stderr.count("\n") == 1 and "pip install" in result.stderr

"""The package's imports point one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torchsets"
LAYERS = [
    {"_core", "storage.migrate"},
    {"_parts"},
    {"taxonomy", "views"},
    {"rewards", "scores", "results"},
    {"metrics", "stages"},
    {"calibration", "selection"},
    {"heads", "multilabel", "data"},
    {"assessment", "labelling"},
    {"classifier"},
    {"config", "plots", "torchmetrics"},
    {"storage", "report", "recipes"},
    {"cli"},
    {"", "__main__"},
]
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip("."): path
    for path in PACKAGE.rglob("*.py")
}


def imported(path):
    """The modules of the package that a file imports anywhere, also within a function or for types alone."""
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    own = [name.partition(".")[2] for name in names if name.partition(".")[0] == "torchsets"]
    return {name if name in FILES else name.rpartition(".")[0] for name in own}


def layer(module):
    return [module in names or module.partition(".")[0] in names for names in LAYERS].index(True)


def test_a_folder_imports_only_from_itself_and_from_lower_layers():
    upwards = [
        (module, other)
        for module, path in FILES.items()
        for other in imported(path)
        if layer(other) >= layer(module) and other.partition(".")[0] != module.partition(".")[0]
    ]
    assert upwards == []


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: imported(path) for module, path in FILES.items()})
    assert set(order.static_order()) == set(FILES)


@pytest.mark.slow
def test_importing_and_predicting_leave_the_slow_libraries_alone():
    code = (
        "import sys, torchsets as ts; ts.SetClassifier(None, ts.rewards.TopK(1))([[0.0, 2.0]]);"
        "print(*{'torch._dynamo', 'scipy.stats', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []

import os
import shlex
from pathlib import Path

import pytest
import torch

from torchsets import cli


def pytest_collectstart():
    """Seed what a module draws when it is imported, such as the rows in its parameters."""
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """Seed a shared fixture: it is made before `seeded`, after whichever test its worker ran last."""
    if fixturedef.scope != "function":
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("TORCHSETS_DATA"):
        pytest.skip("TORCHSETS_DATA is unset")
    return Path(os.environ["TORCHSETS_DATA"])


@pytest.fixture
def run(capsys):
    def run(command):
        cli.main(shlex.split(command))
        run.output = capsys.readouterr()
        return run.output.out

    return run


@pytest.fixture
def refused(capsys):
    def refused(command, message):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main(shlex.split(command))
        out, err = capsys.readouterr()
        lines = err.splitlines()
        assert stop.value.code in (1, 2) and not out and len(lines) == 1 and message in lines[0], err

    return refused


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

import os
from pathlib import Path

import pytest
import torch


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

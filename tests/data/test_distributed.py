"""Two gloo processes on the loopback interface, against one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datafiles
import ranks
import torchsets as ts
from data.test_decoding import write_photos
from samples import same_state

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def torchrun(*arguments, cwd=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(ranks.__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("loader", ["plain", "sampler", "shuffled", "list"])
def test_two_processes_divide_the_work_and_agree_with_one(found, loader):
    model, data = ranks.problem()
    plain = DataLoader(data, 100)
    fitted = ranks.full(model, ts.heads.Residual()).fit(plain)
    for own in (each[loader] for each in found):
        assert 600 <= own["rows"] <= 700
        assert torch.equal(own["logits"], ranks.lone(model).collect(plain).logits)
        assert same_state(own["calibrate"], ranks.lone(model).calibrate(plain).state_dict())
        assert own["fit"]["rule.threshold"] == fitted.rule.threshold
        # The head trains with another number of threads.
        torch.testing.assert_close(own["fit"]["selector.threshold"], fitted.selector.threshold)
    assert same_state(found[0][loader]["fit"], found[1][loader]["fit"])


def test_stages_and_the_guarantees_for_parts_agree_with_one_process(found):
    model, data = ranks.problem()
    expected = [one.fit(DataLoader(data, 100))(data.tensors[0]).mask for one in ranks.guarded(model)]
    assert all(torch.equal(torch.stack(own["guarded"]), torch.stack(expected)) for own in found)


def test_a_loaders_own_iteration_is_honoured(found):
    model, data = ranks.problem()
    for logits in (logits for own in found for logits in own["own __iter__"]):
        torch.testing.assert_close(logits, model(2 * data.tensors[0]).detach())


def test_the_class_order_of_a_distributed_model_is_compared(found):
    assert all("order" in own["order"] for own in found)


def test_heads_that_start_apart_end_alike(found):
    assert same_state(found[0]["own head"], found[1]["own head"])


def test_fewer_batches_than_processes_and_working_alone(found):
    assert [(len(own["wrapped"]), own["alone"]) for own in found] == [(ranks.ROWS, 601)] * 2


def test_aurc_with_a_process_that_has_no_rows(found):
    assert found[0]["AURC"] == found[1]["AURC"] == [ranks.aurc(torch.float64), ranks.aurc(torch.float32)]


def test_a_fault_in_one_process_is_reported_in_all(found):
    for own in found:
        assert all("different data" in message for message in own["shards"])
        assert "row 150 holds NaN" in own["NaN"] and "differ between the processes" in own["two models"]


@pytest.mark.parametrize("mode", ["probe", "finetune"])
def test_the_recipes_run_unchanged(mode, tmp_path):
    datafiles.write_folder(tmp_path / "data/images", ["dark", "light"], 103)
    quick = ["model.pretrained=false", "model.name=test_resnet", "data.size=32", "data.batch_size=8"]
    training = [f"training.mode={mode}", "training.epochs=15"]
    printed = torchrun(
        ROOT / "recipes/train.py", ROOT / "configs/train_folder.toml", *quick, *training, cwd=tmp_path
    )
    assert printed.count("Wrote") == 1
    test = ts.Outputs.load(tmp_path / "runs/folder/test.npz")
    accuracy = (test.logits.argmax(1) == test.labels).double().mean()
    assert len(test) == 21 and accuracy > 0.9
    if mode == "probe":
        torchrun(ROOT / "recipes/evaluate.py", ROOT / "configs/evaluate.toml", "source=model", cwd=tmp_path)
        assert json.loads((tmp_path / "runs/folder/results.json").read_text())["top1"]["coverage"] == accuracy


COMMANDS = """
import os, pathlib
from torchsets import cli
from torchsets.data import _folders, _loaders

read, read_image = [], _folders.read_image
_folders.read_image = lambda photo, least: read.append(photo) or read_image(photo, least)
with _loaders.together():
    for command in pathlib.Path("commands").read_text().splitlines():
        cli.main(command.split())
pathlib.Path(f"read{os.environ['RANK']}").write_text(str(len(read)))
"""


def test_collect_and_predict_divide_the_photos_and_give_what_one_process_does(in_tmp, run):
    write_photos()
    for name in ("90", "91", "92"):  # The first two are a whole batch.
        Path(f"large/LABEL_0/{name}.jpg").write_bytes(b"damaged")
    more = "--batch-size 2 --skip-bad --device cpu"
    collect = f"collect large --model timm:test_resnet --checkpoint last.pth --size 32 {more} -o"
    predict = f"predict p large --format csv {more}"
    run(f"{collect} one.npz")
    run("fit one.npz --alpha 0.2 --trust labels -o p")
    Path("script.py").write_text(COMMANDS)
    Path("commands").write_text(f"{collect} two.npz\n{predict}")
    assert torchrun("script.py") == run(predict)
    one, two = (dict(np.load(f"{name}.npz")) for name in ("one", "two"))
    np.testing.assert_equal(one, two)
    assert [Path(f"read{rank}").read_text() for rank in range(2)] == ["16", "14"]

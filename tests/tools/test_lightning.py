"""A classifier inside a real LightningModule."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

import torchsets as ts
from samples import draw
from torchsets.torchmetrics import Coverage, MeanSize

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|available but not used|in eval mode)")


class System(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.2))
        self.sets = ts.SetClassifier(self.network, ts.Conformal(ts.scores.LAC(), 0.1), classes=list("abc"))
        self.metrics = MetricCollection([Coverage(), MeanSize()])

    def training_step(self, batch):
        self.modes.append(self.network.training)
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        self.modes = []
        return torch.optim.SGD(self.parameters(), 0.1)

    def test_step(self, batch):
        self.metrics.update(self.sets(batch[0]), batch[1])
        self.log_dict(self.metrics)

    def predict_step(self, batch):
        return self.sets(batch[0])


@pytest.fixture
def loader():
    x = torch.randn(250, 4)
    return DataLoader(TensorDataset(x, draw((2 * x[:, :3]).softmax(1))), 64)


def trainer(**options):
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return lightning.Trainer(accelerator="cpu", max_epochs=1, **off, **options)


def test_train_calibrate_test_predict_and_load(loader, tmp_path):
    system, runner = System(), trainer()
    runner.fit(system.train(), loader)
    assert system.modes == [True] * 4
    system.sets.calibrate(loader)
    evaluation, (logged,) = system.sets.evaluate(loader), runner.test(system, loader, verbose=False)
    assert logged == pytest.approx({"Coverage": evaluation.coverage, "MeanSize": evaluation.mean_size})
    names = system.sets(loader.dataset.tensors[0]).names()
    assert ts.Prediction.cat(runner.predict(system, loader)).names() == names
    runner.save_checkpoint(tmp_path / "last.ckpt")
    again = System.load_from_checkpoint(tmp_path / "last.ckpt")
    assert ts.Prediction.cat(trainer().predict(again, loader)).names() == names


def test_mixed_precision_and_fabric(loader):
    system = System()
    system.sets.calibrate(loader)
    assert (
        ts.Prediction.cat(trainer(precision="bf16-mixed").predict(system, loader)).probs.dtype
        == torch.float32
    )
    x = loader.dataset.tensors[0]
    names = system.sets(x).names()
    assert lightning.Fabric(accelerator="cpu").setup(system.sets)(x).names() == names


def test_wrapping_the_module_itself_names_the_remedy():
    system = System()
    system.own = ts.SetClassifier(system, ts.rewards.TopK(1))
    with pytest.raises(ValueError, match=r"part of its own model.*SetClassifier\(self.network"):
        system.train()

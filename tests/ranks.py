"""What each process of test_distributed.py runs. It saves what it found to the folder that it is given."""

import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import torchsets as ts
from samples import draw
from torchsets.torchmetrics import AURC

ROWS = 1203


class Counting(nn.Linear):
    rows = 0

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def problem():
    torch.manual_seed(0)
    model, x = Counting(8, 5), 4 * torch.randn(ROWS, 8)
    return model, TensorDataset(x, draw(model(x).softmax(1)))


def lone(model, **more):
    return ts.SetClassifier(model, ts.Conformal(ts.scores.APS(), 0.1), progress=False, **more)


def full(model, head):
    trainer = ts.SeleTrainer(epochs=3, weight_decay=0.1, progress=False)
    return lone(
        model,
        head=head,
        selector=ts.Selector(accept_rate=0.8),
        temperature="fit",
        features="",
        trainer=trainer,
    )


def guarded(model):
    """The triage after a stage, and the mean over the classes."""
    more = {
        "selector": ts.Selector(risk=0.4, delta=0.3, by=[0, 0, 1, 1, 1]),
        "loss": "top1",
        "stages": [ts.stages.Stacked()],
    }
    return [
        ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.3, by="accepted"), progress=False, **more),
        ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.3, average="macro"), progress=False),
    ]


def aurc(dtype, has_rows=True):
    metric, rows = AURC(), problem()[1].tensors
    if has_rows:
        metric.update(ts.SetClassifier(None, ts.rewards.TopK(1))(rows[0].to(dtype)), rows[1])
    return float(metric.compute())


def failure(call):
    try:
        call()
    except (ValueError, UserWarning) as error:
        return str(error)


def main():
    warnings.simplefilter("error", UserWarning)
    dist.init_process_group("gloo")
    rank, (model, data) = dist.get_rank(), problem()
    torch.manual_seed(rank)
    plain = DataLoader(data, 100)
    loaders = {
        "plain": plain,
        "sampler": DataLoader(data, 100, sampler=DistributedSampler(data)),
        "shuffled": DataLoader(data, 100, shuffle=True),
        "list": list(plain),
    }
    found = {}
    for name, loader in loaders.items():
        model.rows = 0
        found[name] = {
            "logits": lone(model).collect(loader).logits,
            "rows": model.rows,
            "calibrate": lone(model).calibrate(loader).state_dict(),
            "fit": full(model, ts.heads.Residual()).fit(loader).state_dict(),
        }
    found["own head"] = full(model, ts.heads.FromFeatures(nn.Linear(8, 1))).fit(plain).state_dict()
    found["guarded"] = [one.fit(loaders["sampler"])(data.tensors[0]).mask for one in guarded(model)]
    found["wrapped"] = lone(nn.parallel.DistributedDataParallel(model)).collect(DataLoader(data, ROWS)).logits
    found["own __iter__"] = [
        lone(model).collect(Doubling(data, 100, sampler=sampler)).logits
        for sampler in (None, DistributedSampler(data))
    ]
    wrapped = nn.parallel.DistributedDataParallel(problem()[0])
    wrapped.module.config = SimpleNamespace(id2label=dict(enumerate("abcde")))
    found["order"] = failure(lambda: lone(wrapped, classes=list("bacde")))
    unlabelled = DataLoader(data.tensors[0], 100, sampler=DistributedSampler(data))
    shard = DataLoader(Subset(data, range(rank, ROWS - 1, 2)), 100)
    found["alone"] = len(lone(model, distributed=False).collect(shard))
    found["shards"] = [
        failure(lambda: lone(model).collect(shard)),
        failure(lambda: lone(model).collect(list(shard))),
        failure(lambda: lone(model).collect(Wrapper(loaders["sampler"]))),
        failure(lambda: lone(model).collect(Wrapper(unlabelled))),
    ]
    with warnings.catch_warnings(action="ignore"):  # Of compute() without update().
        found["AURC"] = [aurc(dtype, has_rows=rank == 1) for dtype in (torch.float64, torch.float32)]
    data.tensors[0][150] = torch.nan
    found["NaN"] = failure(lambda: lone(model).calibrate(plain))
    model = problem()[0]
    model.bias.data += rank
    found["two models"] = failure(lambda: lone(model).collect(loaders["list"][2:]))
    torch.save(found, Path(sys.argv[1], f"{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

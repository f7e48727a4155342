"""Fit a linear probe on a backbone, or fine-tune it, and store its outputs on images that it never saw.

python recipes/train.py configs/train_cifar100.toml data.size=96 output=runs/small
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm.auto import tqdm

import torchsets as ts
from command import launch, pick_device
from images import Data, Splits
from networks import Model, create
from processes import agree, is_first


@dataclass
class Training:
    mode: Literal["probe", "finetune"] = "probe"
    # For "probe": the penalties to choose from, on a fifth of the training rows.
    l2: list[float] = field(default_factory=lambda: [0.1, 0.03, 0.01, 0.003, 0.001])
    # For "finetune": AdamW with a one-cycle schedule.
    epochs: int = 5
    lr: float = 1e-3
    weight_decay: float = 0.05
    flip: bool = True  # Mirror half of the images.

    def __post_init__(self) -> None:
        if self.epochs < 1 or not self.l2 or min(self.l2) <= 0:
            raise ValueError(f"epochs and each of l2 must be above 0, got {self.epochs} and {self.l2}")


@dataclass
class Settings:
    output: str
    data: Data
    model: Model
    training: Training = field(default_factory=Training)
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False


def logistic_regression(x: Tensor, y: Tensor, classes: int, l2: float) -> nn.Linear:
    """Minimise cross-entropy + l2/2·|W|² on standardised features, and fold the scaling into the layer."""
    center, scale = x.mean(0), x.var(0).mean().sqrt().clamp(min=1e-12)
    x = (x - center) / scale
    layer = nn.Linear(x.shape[1], classes, device=x.device)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(layer(x), y) + l2 / 2 * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    layer.requires_grad_(False)
    layer.weight.div_(scale)
    layer.bias.sub_(layer.weight @ center)
    return layer


def probe(rows: ts.Outputs, classes: int, penalties: list[float], device: torch.device) -> nn.Linear:
    """The rows are in random order, so their first fifth serves to choose the penalty."""
    assert rows.features is not None and rows.labels is not None
    x, y, held = rows.features.to(device), rows.labels.to(device), max(1, len(rows) // 5)

    def validation_loss(l2: float) -> float:
        return float(
            F.cross_entropy(logistic_regression(x[held:], y[held:], classes, l2)(x[:held]), y[:held])
        )

    l2 = min(tqdm(penalties, "probe", leave=False, disable=not is_first()), key=validation_loss)
    print(f"Probe: l2 = {l2}")
    return logistic_regression(x, y, classes, l2)


def finetune(network: nn.Module, loader: DataLoader[Any], training: Training, device: torch.device) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), training.lr, weight_decay=training.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, training.lr, training.epochs * len(loader))
    network = (DistributedDataParallel(network) if dist.is_initialized() else network).train()
    for epoch in range(1, training.epochs + 1):
        total = 0.0
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for x, y in tqdm(loader, f"epoch {epoch}", leave=False, disable=not is_first()):
            if training.flip:
                x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x)
            result = network(x.to(device))
            loss = F.cross_entropy(getattr(result, "logits", result), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"Epoch {epoch}: training loss {total / len(loader):.3f}")


def main(settings: Settings) -> None:
    folder, device = Path(settings.output), pick_device(settings.device)
    if (folder / "model.safetensors").exists() and not settings.overwrite:
        raise ValueError(f"{folder} already holds a model; choose another output, or set overwrite=true")
    torch.manual_seed(settings.seed)
    splits = Splits(settings.data, settings.seed)
    print(f"{len(splits.classes)} classes. Images: {splits}.")
    network, mean, std = create(settings.model, len(splits.classes))
    folder.mkdir(parents=True, exist_ok=True)

    runner = ts.SetClassifier(network.to(device), ts.rewards.TopK(1), features=settings.model.layer)
    if settings.training.mode == "probe":
        rows = runner.collect(splits.loader(splits.train, mean, std))
        layer = probe(rows, len(splits.classes), settings.training.l2, device)
        network.set_submodule(settings.model.layer, layer)
    else:
        finetune(network, splits.loader(splits.train, mean, std, shuffle=True), settings.training, device)
    agree(network)

    heldout, test = (runner.collect(splits.loader(part, mean, std)) for part in (splits.heldout, splits.test))
    if not is_first():
        return
    record = {"settings": json.dumps(asdict(settings)), "splits": splits.digest}
    save_model(network, str(folder / "model.safetensors"), record)
    heldout.save(folder / "heldout.npz")
    test.save(folder / "test.npz")
    print(f"Top-1 accuracy on the held-out images: {runner.evaluate(heldout).coverage:.2%}")
    print(f"Wrote model.safetensors, heldout.npz and test.npz to {folder}")


if __name__ == "__main__":
    launch(main, Settings, __doc__, shared=True)

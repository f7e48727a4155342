"""Fit a linear probe on a backbone, or fine-tune it, and store its outputs on images that it never saw.

python recipes/train.py configs/train_cifar100.toml data.size=96 output=runs/small

It writes model.safetensors to `output`, and heldout.npz and test.npz with logits, features, labels and class
names. An earlier model there needs overwrite=true. torchsets.recipes.Data explains the keys under `data`.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_model
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm.auto import tqdm

import torchsets as ts
from torchsets import recipes


@dataclass
class Model:
    library: Literal["timm", "torchvision", "hf"]
    name: str
    layer: str  # The final linear layer. It is replaced, and its input is kept as the features.
    pretrained: bool = True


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
    data: recipes.Data
    model: Model
    training: Training = field(default_factory=Training)
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False


def finetune(network: nn.Module, loader: DataLoader[Any], training: Training, device: torch.device) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), training.lr, weight_decay=training.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, training.lr, training.epochs * len(loader))
    network = (DistributedDataParallel(network) if dist.is_initialized() else network).train()
    for epoch in range(1, training.epochs + 1):
        total = 0.0
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for x, y in tqdm(loader, f"epoch {epoch}", leave=False, disable=not recipes.is_first() or None):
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
    folder, device = Path(settings.output), recipes.device(settings.device)
    if (folder / "model.safetensors").exists() and not settings.overwrite:
        raise ValueError(f"{folder} already holds a model; choose another output, or set overwrite=true")
    torch.manual_seed(settings.seed)
    name, layer = f"{settings.model.library}:{settings.model.name}", settings.model.layer
    network: Any = ts.pretrained(name, size=settings.data.size, untrained=not settings.model.pretrained)
    if layer != network.last_layer:
        raise ValueError(
            f"model.layer {layer!r} is not the final linear layer, which is {network.last_layer!r}"
        )
    splits = recipes.Splits(settings.data, network, settings.seed)
    print(f"{len(splits.classes)} classes. Images: {splits}.")
    folder.mkdir(parents=True, exist_ok=True)

    last = nn.Linear(network.get_submodule(layer).in_features, len(splits.classes))
    network.set_submodule(layer, last)
    if settings.training.mode == "probe":
        more: Any = {"penalties": settings.training.l2, "seed": settings.seed, "progress": recipes.is_first()}
        probed, _ = ts.probe(network.to(device), splits.loader(splits.train), fraction=1, **more)
        last.load_state_dict(probed.get_submodule(layer).state_dict(), strict=False)
    else:
        finetune(network.to(device), splits.loader(splits.train, shuffle=True), settings.training, device)
    if recipes.is_first():
        record = {"settings": json.dumps(asdict(settings)), "splits": splits.digest}
        save_model(network, str(folder / "model.safetensors"), record)
    if dist.is_initialized():
        dist.barrier()

    # From the saved model, which the outputs then name, so that a predictor can get it again.
    heldout, test = recipes.Run(folder).model_outputs(settings.device)
    if not recipes.is_first():
        return
    heldout.save(folder / "heldout.npz")
    test.save(folder / "test.npz")
    accuracy = ts.SetClassifier(None, ts.rewards.TopK(1), trust=["labels"]).evaluate(heldout).coverage
    print(f"Top-1 accuracy on the held-out images: {accuracy:.2%}")
    print(f"Wrote model.safetensors, heldout.npz and test.npz to {folder}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__, in_each_process=True)

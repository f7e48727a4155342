"""Compare uncertainties for the top class by their AURC, over several seeds.

python recipes/compare_heads.py configs/compare_heads.toml seeds=[0]

If compare_views.py has run, its outputs are compared too.

Each AURC has a 95% interval for its change. A head that is not kept counts with the softmax's AURC, which is
what its user gets. On CIFAR-100, heads that start from nothing, such as `Linear`, do not beat the softmax.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

import torchsets as ts
from torchsets import heads, metrics, recipes

Rows = tuple[ts.Outputs, ts.Outputs]
COLUMNS = {
    "aurc": ("AURC", ".2%"),
    "seeds": ("over seeds", ""),
    "change": ("against softmax", "+.1%"),
    "interval": ("95% interval", ""),
    "kept": ("kept", ""),
}
RESAMPLES = 200


@dataclass
class Settings:
    run: str  # The training recipe's output folder. The results are written there.
    layers: list[str]  # Layers whose pooled inputs together are the widest features to try.
    seeds: list[int]
    device: str = "auto"

    def __post_init__(self) -> None:
        if not self.seeds:
            raise ValueError("seeds is empty; give at least one")


def with_features(rows: Rows, keep: bool) -> Rows:
    """The rows as from a plain model, so that no classifier needs to know their views."""
    heldout, test = (
        ts.Outputs(logits=x.logits, labels=x.labels, features=x.features if keep else None) for x in rows
    )
    return heldout, test


def measure(
    rows: Rows, head: Callable[[], nn.Module], seeds: list[int], objective: Any = ts.sele_loss
) -> dict[str, Any]:
    """One row of the table. The interval resamples the test rows, for the mean over the seeds."""
    heldout, test = rows
    uncertainties, kept = [], []
    for seed in seeds:
        torch.manual_seed(seed)
        trainer = ts.SeleTrainer(objective=objective, seed=seed, progress=False)
        selector = ts.Selector(accept_rate=0.8)
        classifier = ts.SetClassifier(
            None, ts.rewards.TopK(1), selector=selector, head=head(), trainer=trainer, seed=seed
        )
        uncertainties.append(classifier.fit(heldout)(test).uncertainty)
        if classifier.summary.head_kept is None:
            break
        kept.append(classifier.summary.head_kept)
    softmax = ts.SetClassifier(None, ts.rewards.TopK(1))(test)
    losses = softmax.probs.argmax(1) != test.labels

    def areas(rows: Tensor) -> Tensor:
        return torch.stack([metrics.aurc(s[rows], losses[rows]) for s in uncertainties])

    def change(rows: Tensor) -> Tensor:
        return areas(rows).mean() / metrics.aurc(softmax.uncertainty[rows], losses[rows]) - 1

    everything = torch.arange(len(test))
    draws = torch.randint(len(test), (RESAMPLES, len(test)), generator=torch.Generator().manual_seed(0))
    each, error = areas(everything), torch.stack(list(map(change, draws))).std()
    found = float(change(everything))
    return {
        "aurc": float(each.mean()),
        "seeds": f"{100 * each.min():.2f} to {100 * each.max():.2f}" if kept else None,
        "change": found,
        "interval": f"{100 * (found - 1.96 * error):+.1f} to {100 * (found + 1.96 * error):+.1f}"
        if error
        else None,
        "kept": f"{sum(kept)} of {len(kept)}" if kept else None,
    }


def best_norm(heldout: ts.Outputs) -> int:
    """The p for max logit, chosen on the held-out rows."""
    return min(
        range(2, 9),
        key=lambda p: (
            ts.SetClassifier(None, ts.rewards.TopK(1), head=heads.MaxLogit(p)).evaluate(heldout).aurc
        ),
    )


def main(settings: Settings) -> None:
    folder, run = Path(settings.run), recipes.Run(settings.run)
    features = run.stored_outputs()
    logits, layers = (
        with_features(features, False),
        run.model_outputs(settings.device, layers=settings.layers),
    )
    if not recipes.is_first():
        return
    assert features[0].features is not None
    width, p, cross_entropy = (
        features[0].features.shape[1],
        best_norm(logits[0]),
        F.binary_cross_entropy_with_logits,
    )

    def network() -> nn.Module:
        return heads.FromFeatures(nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 1)))

    cases: dict[str, tuple[Any, ...]] = {
        "softmax (plug-in risk)": (logits, heads.PlugIn),
        "margin": (logits, heads.Margin),
        "entropy": (logits, heads.Entropy),
        "max logit": (logits, heads.MaxLogit),
        f"max logit, {p}-norm": (logits, lambda: heads.MaxLogit(p)),
        "Linear on features": (features, heads.Linear),
        "a network on features": (features, network),
        "Residual(memory=0), logits": (logits, lambda: heads.Residual(memory=0)),
        "Residual(memory=0), features": (features, lambda: heads.Residual(memory=0)),
        "Residual, logits": (logits, heads.Residual),
        "Residual, features": (features, heads.Residual),
        "Residual, layers": (layers, heads.Residual),
        "the same by cross-entropy": (layers, heads.Residual, cross_entropy),
    }
    if (folder / "heldout_views.npz").exists():
        views = with_features(
            run.stored_outputs(folder / "heldout_views.npz", folder / "test_views.npz"), True
        )
        cases["views: softmax"] = (views, heads.PlugIn)
        cases["views: Residual, features"] = (views, heads.Residual)
        cases["views: by cross-entropy"] = (views, heads.Residual, cross_entropy)
    results = {
        name: measure(rows, head, settings.seeds, *objective)
        for name, (rows, head, *objective) in tqdm(cases.items(), "heads", leave=False, disable=None)
    }
    text = f"{len(logits[0])} held-out rows, {len(logits[1])} test rows, {len(settings.seeds)} seeds.\n\n"
    text += recipes.table(results, COLUMNS)
    (folder / "heads.txt").write_text(text + "\n", encoding="utf-8")
    print(f"{text}\n\nWrote heads.txt to {folder}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__, in_each_process=True)

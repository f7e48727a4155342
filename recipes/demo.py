"""The main job on scikit-learn's digits: train a small network, wrap it, calibrate, fit a head, predict."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import torchsets as ts
from torchsets import heads, recipes, report, rewards, scores

with recipes.extras():
    from sklearn.datasets import load_digits

SHAPES = [
    "round",
    "straight",
    "curved",
    "curved",
    "straight",
    "curved",
    "round",
    "straight",
    "round",
    "round",
]


def train_network(x: Tensor, y: Tensor) -> nn.Module:
    network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01, weight_decay=1.0)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network


def main() -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    x += 0.25 * torch.randn_like(x)  # Clean digits leave too little to be unsure about.
    train, heldout, test = torch.randperm(len(x)).tensor_split([400, 1300])
    network = train_network(x[train], y[train])
    heldout_loader, test_loader = (DataLoader(TensorDataset(x[i], y[i]), 128) for i in (heldout, test))
    print(
        f"Noisy digits: {len(train)} to train the network, {len(heldout)} held out, {len(test)} to test on."
    )

    taxonomy = ts.Taxonomy.from_paths(f"{shape}/{digit}" for digit, shape in enumerate(SHAPES))
    by_shape = ts.Conformal(scores.Composite(taxonomy, ratio=0.25), alpha=0.05)
    classifiers = {
        "top class": ts.SetClassifier(network, rewards.TopK(1)),
        "best F1 set": ts.SetClassifier(network, rewards.FBeta(1)),
        "digit, shape or all": ts.SetClassifier(network, rewards.Hierarchical(taxonomy, 0.7, 0.4)),
        "95% sets": ts.SetClassifier(network, ts.Conformal(scores.LAC(), alpha=0.05)),
        "95% sets, by shape": ts.SetClassifier(network, by_shape),
        "abstain, risk 0.05": ts.SetClassifier(
            network, rewards.TopK(1), selector=ts.Selector(risk=0.05), head=heads.Residual(), features="2"
        ),
    }
    rows = {
        name: recipes.figures(c.fit(heldout_loader).evaluate(test_loader)) for name, c in classifiers.items()
    }

    shown = test[:10]
    sets, abstaining = classifiers["95% sets, by shape"](x[shown]), classifiers["abstain, risk 0.05"]
    answers = abstaining(x[shown])
    print(f"\ntruth  {'95% set, by shape':<20}  answer")
    for truth, names, top, accepted in zip(
        y[shown], sets.names(), answers.sets(), answers.accepted, strict=True
    ):
        print(f"{truth:>5}  {'{' + ', '.join(names) + '}':<20}  {top[0] if accepted else 'abstains'}")
    print(f"\n{recipes.table(rows)}\n\nThe last row in words:\n{abstaining.summary}")
    page = Path("runs/demo/report.html")
    page.parent.mkdir(parents=True, exist_ok=True)
    report.write(classifiers, test_loader, page, title="noisy digits", images=x[test].view(-1, 1, 8, 8))
    ts.save(abstaining, page.with_name("predictor.safetensors"))
    print(f"\nThat predictor: {page.with_name('predictor.safetensors')}")
    print(f"The report, with intervals and plots: {page}")


if __name__ == "__main__" and recipes.is_first():
    main()

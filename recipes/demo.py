"""The main job on generated digits: train a small network, wrap it, let `auto` choose, and export."""

from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.transforms.functional import to_pil_image, to_tensor

import torchsets as ts
from torchsets import recipes, report, rewards, scores

with recipes.extras():
    import matplotlib  # noqa: F401  # For the report, so that its lack shows before the work.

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
PREPROCESS = transforms.Compose(
    [
        transforms.Grayscale(),
        transforms.Resize((12, 12)),
        transforms.ToTensor(),
        transforms.Normalize(0.25, 0.5),
    ]
)


def digits(count: int) -> tuple[Tensor, Tensor]:
    """Images [count, 1, 12, 12] of a digit that is turned, stretched, moved and noisy, and their labels."""
    glyphs = [Image.new("L", (12, 12)) for _ in range(10)]
    for digit, glyph in enumerate(glyphs):
        ImageDraw.Draw(glyph).text((6, 6), str(digit), 255, ImageFont.load_default(12), "mm")
    labels = torch.randint(10, (count,))
    images = torch.stack(list(map(to_tensor, glyphs)))[labels]
    grid = F.affine_grid(torch.eye(2, 3) + 0.15 * torch.randn(count, 2, 3), list(images.shape), False)
    return F.grid_sample(images, grid, align_corners=False) + 0.12 * torch.randn_like(images), labels


def train_network(x: Tensor, y: Tensor) -> nn.Module:
    network = nn.Sequential(nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01, weight_decay=1.0)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network


def write_photos(x: Tensor, folder: Path) -> None:
    """As files that `PREPROCESS` reads back. Their levels leave room for the noise."""
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(x):
        to_pil_image((127.5 * (image + 0.5)).round().clamp(0, 255).byte()).save(folder / f"{number}.png")


def main() -> None:
    torch.manual_seed(0)
    x, y = digits(17000)
    train, heldout, test = torch.arange(len(x)).tensor_split([4000, 12000])
    network = train_network(x[train], y[train])
    vars(network).update(preprocess=PREPROCESS, classes=[str(digit) for digit in range(10)])
    heldout_loader, test_loader = (DataLoader(TensorDataset(x[i], y[i]), 512) for i in (heldout, test))
    print(
        f"Noisy digits: {len(train)} to train the network, {len(heldout)} held out, {len(test)} to test on."
    )

    taxonomy = ts.Taxonomy.from_paths(f"{shape}/{digit}" for digit, shape in enumerate(SHAPES))
    by_shape = ts.Conformal(scores.Composite(taxonomy, ratio=0.25), alpha=0.05)
    classifiers = {
        "top class": ts.SetClassifier(network, rewards.TopK(1)),
        "best F1 set": ts.SetClassifier(network, rewards.FBeta(1)),
        "digit, shape or all": ts.SetClassifier(network, rewards.Hierarchical(taxonomy, 0.7, 0.4)),
        "95% sets, by shape": ts.SetClassifier(network, by_shape),
        "95% sets": ts.SetClassifier(network, ts.Conformal(scores.LAC(), alpha=0.05)),
        "risk 0.05": ts.SetClassifier(network, rewards.TopK(1), selector=ts.Selector(risk=0.05, delta=0.05)),
    }
    for classifier in classifiers.values():
        classifier.fit(heldout_loader)
    # These two learn from some of the held-out rows. The features are the input of the last layer.
    classifiers["95% sets, auto"] = ts.auto(network, heldout_loader, alpha=0.05, features="3")
    classifiers["risk 0.05, auto"] = ts.auto(network, heldout_loader, risk=0.05, features="3")
    rows = {name: recipes.figures(c.evaluate(test_loader)) for name, c in classifiers.items()}

    shown = test[:10]
    sets, abstaining = classifiers["95% sets, auto"](x[shown]), classifiers["risk 0.05, auto"]
    answers = abstaining(x[shown])
    print(f"\ntruth  {'95% set':<20}  answer")
    for truth, members, top, accepted in zip(
        y[shown], sets.sets(), answers.sets(), answers.accepted, strict=True
    ):
        shortlist = "{" + ", ".join(map(str, members)) + "}"
        print(f"{truth:>5}  {shortlist:<20}  {top[0] if accepted else 'abstains'}")
    print(f"\n{recipes.table(rows)}\n\nThe last row in words:\n{abstaining.summary}")
    page = Path("runs/demo/report.html")
    page.parent.mkdir(parents=True, exist_ok=True)
    report.write(classifiers, test_loader, page, title="noisy digits", images=x[test])
    ts.save(abstaining, page.with_name("predictor.safetensors"))
    print(f"\nThat predictor: {page.with_name('predictor.safetensors')}")
    print(f"The report, with intervals and plots: {page}")

    photos, file = page.with_name("photos"), page.with_name("predictor.onnx")
    write_photos(x[test[:200]], photos)
    checked = ts.export(abstaining, file, photos)
    print(
        f"Exported, it gives the same answers for {checked['agreed']} of the {checked['rows']} in {photos}."
    )
    print(f"The one file to deploy, which needs only ONNX Runtime: {file}")


if __name__ == "__main__" and recipes.is_first():
    main()

"""Plot which set each reward answers, for every row of three probabilities.

python recipes/simplex.py configs/simplex.toml rules.FBeta.beta=2

The manual's picture is made with no override but output=docs/pictures/simplex.png.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchsets as ts
from torchsets import config, recipes

with recipes.extras():
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

HEIGHT = math.sqrt(3) / 2
CORNERS = [(0, 0), (1, 0), (0.5, HEIGHT)]
# One colour for each set, numbered by its bits: the empty set, {0}, {1}, {0, 1}, {2} and so on.
COLORS = ["#222222", "#D55E00", "#F0E442", "#E69F00", "#0072B2", "#CC79A7", "#009E73", "#DDDDDD"]


@dataclass
class Settings:
    output: str  # The picture to write: .png, .svg or .pdf.
    classes: list[str]  # Three paths, such as "fish/trout". They go to every rule that takes a taxonomy.
    rules: dict[str, dict[str, Any]]  # For each panel's title, a rule.
    pixels: int = 400
    columns: int = 6

    def __post_init__(self) -> None:
        if len(self.classes) != 3:
            raise ValueError(f"classes must list three paths, got {len(self.classes)}")
        if not self.rules or self.columns < 1 or not 2 <= self.pixels <= 2000:
            raise ValueError("give at least one rule and one column, and from 2 to 2000 pixels")


def regions(rule: nn.Module, pixels: int) -> Tensor:
    """An image [pixels, pixels] of the triangle, from its base up: each set's number, and NaN outside."""
    steps = (torch.arange(pixels, dtype=torch.float64) + 0.5) / pixels
    up, across = torch.meshgrid(steps, steps, indexing="ij")
    probs = torch.stack([1 - across - up / 2, across - up / 2, up], 2)
    inside = probs.amin(2) >= 0
    image = torch.full_like(up, math.nan)
    image[inside] = (rule(probs[inside]) * torch.tensor([1, 2, 4])).sum(1).double()
    return image


def draw(axes: Axes, image: Tensor, names: list[str], title: str) -> None:
    axes.imshow(
        image.numpy(),
        ListedColormap(COLORS),
        vmin=0,
        vmax=7,
        origin="lower",
        extent=(0, 1, 0, HEIGHT),
        interpolation="nearest",
    )
    axes.fill(*zip(*CORNERS, strict=True), fill=False, linewidth=0.8)
    for (x, y), name, side in zip(CORNERS, names, ["left", "right", "center"], strict=True):
        axes.text(x, y + (0.02 if y else -0.08), name, ha=side, fontsize=8, parse_math=False)
    axes.set_title(title, fontsize=9, pad=14, parse_math=False)
    axes.set_axis_off()


def caption(title: str, description: dict[str, Any]) -> str:
    shown = [f"{key}={value}" for key, value in description.items() if key != "type" and len(str(value)) < 30]
    return f"{title}\n" + (", " if sum(map(len, shown)) < 30 else "\n").join(shown)


def main(settings: Settings) -> None:
    taxonomy = ts.Taxonomy.from_paths(settings.classes)
    columns = min(settings.columns, len(settings.rules))
    rows = math.ceil(len(settings.rules) / columns)
    figure = Figure((max(2.3 * columns, 7), 2.6 * rows + 0.7), dpi=110, layout="constrained")
    for panel, (title, description) in enumerate(settings.rules.items(), 1):
        rule = config.build(description, f"rules.{title}", taxonomy=taxonomy)
        if not isinstance(rule, nn.Module):
            raise ValueError(f"rules.{title} needs the type of a rule, such as type = 'rewards.TopK'")
        image = regions(rule, settings.pixels)
        draw(figure.add_subplot(rows, columns, panel), image, taxonomy.names, caption(title, description))

    numbers = sorted(range(8), key=int.bit_count)
    sets = [[name for bit, name in enumerate(taxonomy.names) if number >> bit & 1] for number in numbers]
    legend = figure.legend(
        [Patch(color=COLORS[number]) for number in numbers],
        ["{" + ", ".join(names) + "}" for names in sets],
        loc="outside lower center",
        ncols=8 if columns > 4 else 4,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    Path(settings.output).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(settings.output)
    print(f"Wrote {settings.output}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__)

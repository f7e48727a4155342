"""How often each check of the data fires on clean rows, and how often it finds the mistake that it is for.

    python benchmarks/false_alarms.py [--runs 1000] [--photos FOLDER] [outputs | reuse | photos | mistakes]

A check fires if it refuses the rows, or leaves any out as copies.

The manual's figures are for 250 runs of each kind of clean rows, with each of 20, 50, 100, 300 and 1000 rows
and 2, 4, 10 and 100 classes. The long tail on which a check fired was the reverse of the training data's. The
fixed camera has 1000 runs each of 20, 50 and 200 frames. No check fired in 1000 draws each of 20 and 200 of
10000 CIFAR-100 photos, apart from the 2 that it takes for copies among all.
"""

import argparse
import io
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

import torchsets as ts
from torchsets._core import markup
from torchsets._core.grouping import places
from torchsets.classifier._copies import Marks, mark_columns
from torchsets.classifier._screening import SeenRows
from torchsets.data._batch import Batch
from torchsets.data._photo_copies import photo_groups, thumbnails

SIZES = (20, 50, 100, 300, 1000)
Draw = Callable[[int, int], ts.Outputs]


def gaussian(
    rows: int, classes: int, gap: float = 2.0, shares: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Calibrated logits for balanced classes, and labels with these shares."""
    labels = (torch.ones(classes) if shares is None else shares).multinomial(rows, True)
    return gap * (torch.randn(rows, classes) + gap * F.one_hot(labels, classes)), labels


def plain(rows: int, classes: int, gap: float = 2.0, scale: float = 1.0) -> ts.Outputs:
    logits, labels = gaussian(rows, classes, gap)
    return ts.Outputs(logits=scale * logits, labels=labels)


def long_tail(rows: int, classes: int, reverse: bool = False) -> ts.Outputs:
    """The model favours the head. Its rows come from the same mix, or from the reverse."""
    shares = 0.01 ** torch.linspace(0, 1, classes)
    logits, labels = gaussian(rows, classes, 1.5, shares.flip(0) if reverse else shares)
    return ts.Outputs(logits=logits + shares.log(), labels=labels)


def easy_classes(rows: int, classes: int) -> ts.Outputs:
    """A flawless model that is far surer of some classes than of others."""
    logits, labels = gaussian(rows, classes, 8)
    return ts.Outputs(logits=logits * 0.002 * 4 ** (labels[:, None] % 4), labels=labels)


def twin_classes(rows: int, classes: int) -> ts.Outputs:
    """The model cannot tell the first two classes apart."""
    logits, labels = gaussian(rows, classes, 3)
    logits[:, :2] = logits[:, :2].amax(1, keepdim=True) + torch.randn(rows, 2)
    return ts.Outputs(logits=logits, labels=labels)


def forest(rows: int, classes: int, trees: int, as_logits: bool = False) -> ts.Outputs:
    logits, labels = gaussian(rows, classes, 2.5)
    ballots = logits.softmax(1).multinomial(trees, True)
    votes = (
        torch.zeros(rows, classes).double().scatter_add(1, ballots, torch.ones_like(ballots).double()) / trees
    )
    return (
        ts.Outputs(logits=(votes + 1e-6).log(), labels=labels)
        if as_logits
        else ts.Outputs(probs=votes, labels=labels)
    )


def rounded(rows: int, classes: int, digits: int) -> ts.Outputs:
    logits, labels = gaussian(rows, classes, 2.5)
    probs = logits.double().softmax(1).round(decimals=digits)
    return ts.Outputs(
        probs=probs + (1 - probs.sum(1, keepdim=True)) * F.one_hot(probs.argmax(1), classes), labels=labels
    )


def saturated(rows: int, classes: int, dtype: torch.dtype, scale: float) -> ts.Outputs:
    logits, labels = gaussian(rows, classes, 3)
    return ts.Outputs(probs=(scale * logits).softmax(1).to(dtype), labels=labels)


def half_logits(rows: int, classes: int) -> ts.Outputs:
    logits, labels = gaussian(rows, classes)
    return ts.Outputs(logits=logits.bfloat16(), labels=labels)


def with_columns(rows: int, classes: int) -> ts.Outputs:
    """A table with columns that group the rows, and are no units."""
    found = plain(rows, classes)
    assert found.logits is not None and found.labels is not None
    order = found.logits.argsort(1, descending=True)
    columns = {
        "predicted": order[:, 0],
        "runner-up": order[:, 1],
        "correct": order[:, 0] == found.labels,
        "batch": torch.arange(rows) // 4,
        "site": torch.randint(12, (rows,)),
    }
    found._other_columns = {name: x.numpy().astype(str) for name, x in columns.items()}
    return found


CLEAN: dict[str, Draw] = {
    "a calibrated model": plain,
    "a weak model": partial(plain, gap=0.5),
    "a weak, overconfident model": partial(plain, gap=0.5, scale=20),
    "a nearly flawless, underconfident model": partial(plain, gap=5, scale=0.02),
    "a flawless model, surer of some classes": easy_classes,
    "a long tail": long_tail,
    "a long tail, reversed since training": partial(long_tail, reverse=True),
    "two classes that it cannot tell apart": twin_classes,
    "votes of 10 trees": partial(forest, trees=10),
    "votes of 300 trees": partial(forest, trees=300),
    "logarithms of the votes of 100 trees": partial(forest, trees=100, as_logits=True),
    "probabilities with 2 decimals": partial(rounded, digits=2),
    "probabilities with 4 decimals": partial(rounded, digits=4),
    "saturated float16 probabilities": partial(saturated, dtype=torch.float16, scale=2),
    "saturated float32 probabilities": partial(saturated, dtype=torch.float32, scale=10),
    "bfloat16 logits": half_logits,
    "a table with five other columns": with_columns,
}


def fired(rows: ts.Outputs) -> str | None:
    """The check that these rows set off."""
    classifier = ts.SetClassifier(None, ts.rewards.TopK(1), outputs=rows.kind)
    try:
        return "copies" if classifier._screened(rows, labelled=True)[1].copies else None
    except ValueError as error:
        return (
            "own answers" if "own answers" in str(error) else str(error).rpartition("--trust ")[2].rstrip(")")
        )


def on_outputs(runs: int) -> markup.Table:
    table = []
    for name, draw in CLEAN.items():
        cases = [(rows, classes) for rows in SIZES for classes in (2, 4, 10, 100)] * (runs // 4)
        found = Counter((fired(draw(*case)), *case) for case in cases)
        where = ", ".join(
            f"{n} × {check} at {rows} × {classes}" for (check, rows, classes), n in found.items() if check
        )
        table.append({"clean rows": name, "fits": str(len(cases)), "fired": where or "never"})
    return table


def on_test_rows(runs: int) -> markup.Table:
    """How often new rows are taken for those of the calibration. Both have the same number of each label."""

    def marks(draw: Draw, rows: int, classes: int) -> Marks:
        found = Batch.of(draw(4 * rows, classes))
        some = torch.from_numpy(places(found.true_labels.numpy()) < rows // classes)
        return Marks.take_from(mark_columns(found[some.nonzero()[:, 0]], None))

    table = []
    for name in ("a calibrated model", "votes of 10 trees", "saturated float16 probabilities"):
        cases = [(CLEAN[name], rows, classes) for rows in (20, 200, 1000) for classes in (2, 10)] * (
            runs // 4
        )
        hits = sum(SeenRows.of(marks(*case)).recur_in(marks(*case)) for case in cases)
        table.append({"new test rows": name, "taken for the calibration's": f"{hits} of {len(cases)}"})
    return table


def fixed_camera(frames: int) -> Tensor:
    """One textured scene with sensor noise, through which a square of 3 to 12 pixels moves."""
    scene = F.interpolate(torch.rand(1, 3, 8, 8), size=64, mode="bicubic").clamp(0, 1)
    x, side = scene + 0.02 * torch.rand(()) * torch.randn(frames, 3, 64, 64), int(torch.randint(3, 13, ()))
    colours = torch.rand(3, 3, 1, 1)
    for frame, (down, across) in zip(x, torch.randint(64 - side, (frames, 2)).tolist(), strict=True):
        frame[:, down : down + side, across : across + side] = colours[down % 3]
    return x


def as_input(image: Image.Image) -> Tensor:
    pixels = np.asarray(image.convert("RGB").resize((64, 64), Image.Resampling.BICUBIC), np.float32)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def saved(image: Image.Image, quality: int) -> Image.Image:
    image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def thumbs_of(x: Tensor) -> Tensor:
    found = thumbnails(x)
    assert found is not None
    return found


def on_photos(runs: int, folder: Path | None) -> markup.Table:
    table = []
    for frames in (20, 50, 200):
        hits = sum(len(set(photo_groups(thumbs_of(fixed_camera(frames))))) < frames for _ in range(runs))
        table.append({"photos": f"{frames} frames of a fixed camera", "result": f"fired in {hits} of {runs}"})
    if folder is None:
        return table
    images = [Image.open(path).copy() for path in sorted(folder.rglob("*.png"))]
    thumbs = thumbs_of(torch.stack(list(map(as_input, images))))
    copies = len(images) - len(set(groups := photo_groups(thumbs)))
    table.append({"photos": f"all {len(images)} of the folder", "result": f"{copies} taken for copies"})
    distinct = torch.from_numpy(np.unique(groups, return_index=True)[1])
    for count in (20, 200):
        draws = (distinct[torch.randperm(len(distinct))[:count]] for _ in range(runs))
        hits = sum(len(set(photo_groups(thumbs[rows]))) < count for rows in draws)
        table.append({"photos": f"{count} of the others", "result": f"fired in {hits} of {runs}"})
    some = distinct[:: len(distinct) // 1000]
    changes: dict[str, Callable[[Image.Image], Image.Image]] = {
        "JPEG of quality 90": partial(saved, quality=90),
        "JPEG of quality 75": partial(saved, quality=75),
        "JPEG of quality 50": partial(saved, quality=50),
        "twice the size": lambda x: x.resize((2 * x.width, 2 * x.height)),
        "three quarters of the size": lambda x: x.resize((3 * x.width // 4, 3 * x.height // 4)),
    }
    for name, change in changes.items():
        again = thumbs_of(torch.stack([as_input(change(images[at])) for at in some]))
        one, other = np.split(photo_groups(torch.cat([thumbs[some], again])), 2)
        table.append({"photos": f"copies: {name}", "result": f"{(one == other).mean():.1%} found"})
    return table


def mistaken(kind: str, rows: int, classes: int) -> ts.Outputs:
    logits, labels = gaussian(rows, classes, 2.0 if classes <= 10 else 3.2)
    own = torch.arange(classes)
    wrong = {
        "another numbering": torch.randperm(classes)[labels],
        "labels off by one": (labels + 1) % classes,
        "two names swapped": torch.cat([own[:2].flip(0), own[2:]])[labels],
        "labels of other rows": labels[torch.randperm(rows)],
        "the model's own answers": logits.argmax(1),
    }
    if kind in wrong:
        return ts.Outputs(logits=logits, labels=wrong[kind])
    return ts.Outputs(logits=logits, labels=labels)[torch.arange(rows) % (rows - rows // 10)]


def on_mistakes(runs: int) -> markup.Table:
    kinds = "a tenth are copies", "another numbering", "labels off by one", "two names swapped"
    cases = [(10, 50), (10, 200), (10, 1000), (100, 200), (100, 1000), (100, 5000)]

    def found(kind: str, classes: int, rows: int) -> str:
        return f"{np.mean([bool(fired(mistaken(kind, rows, classes))) for _ in range(runs)]):.0%}"

    return [
        {"found, of classes × rows": kind} | {f"{n} × {rows}": found(kind, n, rows) for n, rows in cases}
        for kind in (*kinds, "labels of other rows", "the model's own answers")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["outputs", "reuse", "photos", "mistakes"])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--photos", type=Path, help="a folder of distinct PNG photos, such as CIFAR's")
    parser.add_argument("--seed", type=int, default=2)
    options = parser.parse_args()
    parts: dict[str, Callable[[int], markup.Table]] = {
        "outputs": on_outputs,
        "reuse": on_test_rows,
        "photos": partial(on_photos, folder=options.photos),
        "mistakes": on_mistakes,
    }
    for name in options.parts:
        torch.manual_seed(options.seed)
        print(markup.as_text(parts[name](options.runs)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

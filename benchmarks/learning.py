"""What stages, heads and `auto` gain, beside the best method of TorchCP and of MAPIE if installed.

The strong networks come from the folder TORCHSETS_DATA, and the others from benchmarks/networks.py. Every
method learns and calibrates on 5000 rows, and is measured on others.

densenet and wideresnet are DenseNet-BC-100 and WideResNet-16-4, whose logits are from
EFS-OpenSource/calibration-framework, with 5000 test rows. fashion was trained on 55000 images and has 128
features. probe is that of configs/train_cifar100.toml. It adds the last layer's 512 features or those of
three layers, and then six views or the features of DINOv2, and its changes count from the plain probe. Both
have 10000 test rows.

The methods were designed without the test rows. For sets, `auto` spends 2800 rows on learning, or 500 at α =
0.02, and for a risk 1400. A peer's temperature takes 1000. A head that was not kept counts as no change. A
stage may change the top class, and a head only ranks the model's own. "by cross-entropy" is heads.Stacked,
trained with that loss in place of SELE.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import networks
import peers
import torchsets as ts
import workload
from torchsets import heads, metrics, rewards, scores, stages

Rows = tuple[Any, Any]
Row = dict[str, Any]


def cases() -> Iterator[tuple[str, Rows, Rows, float, float]]:
    """Each name; the held-out and test rows; those of the plain model, as the baseline; α; and the risk."""
    for name in ("densenet", "wideresnet") if workload.DATA else ():
        both: Any = ts.Outputs.load(Path(workload.DATA or "", f"cifar100_{name}.npz"))
        first, second = (
            ts.Outputs(logits=both.logits[x], labels=both.labels[x]) for x in (slice(5000), slice(5000, None))
        )
        yield name, (first, second), (first, second), 0.1, 0.05

    def joined(*names: str, width: int | None = None, views: int = 1) -> Rows:
        """The mean of the first `views` files, with the features of the others beside its own."""
        found = []
        for files in zip(*map(networks.paths, names), strict=True):
            parts: Any = [ts.Outputs.load(file) for file in files]
            logits = torch.stack([part.logits for part in parts[:views]], 1)
            own = torch.stack([part.features for part in parts[:views]]).mean(0)
            features = torch.cat(
                [
                    own if width is None else own[:, own.shape[1] - width :],
                    *(x.features for x in parts[views:]),
                ],
                1,
            )
            more: Any = (
                {"view_logits": logits, "views": [x.views[0] for x in parts[:views]]} if views > 1 else {}
            )
            found.append(
                ts.Outputs(
                    logits=logits.mean(1),
                    labels=parts[0].labels,
                    features=features if features.numel() else None,
                    **more,
                )
            )
        return found[0], found[1]

    if networks.paths("fashion")[1].exists():
        plain = joined("fashion", width=0)
        yield "fashion", plain, plain, 0.02, 0.05
        yield "fashion + features", joined("fashion"), plain, 0.02, 0.05
    if networks.paths("second")[1].exists():
        plain, views = joined("view0", width=0), [f"view{number}" for number in range(6)]
        yield "probe", plain, plain, 0.1, 0.05
        yield "probe + features", joined("view0", width=512), plain, 0.1, 0.05
        yield "probe + 3 layers", joined("view0"), plain, 0.1, 0.05
        yield "probe + layers, views", joined(*views, views=6), plain, 0.1, 0.05
        yield "probe + layers, DINOv2", joined("view0", "second"), plain, 0.1, 0.05


def fitted(rows: Rows, rule: torch.nn.Module | None = None, **more: Any) -> ts.SetClassifier:
    views = ts.views.images(len(rows[0].views)) if rows[0].views else None
    return ts.SetClassifier(None, rule or rewards.TopK(1), views=views, progress=False, **more).fit(rows[0])


def probabilities(rows: Rows, plain: Rows, alpha: float) -> Row:
    """Sizes at the threshold that covers 1 − α of the test rows; AURCs; and their changes from the first."""
    found = {
        "plain": fitted(plain)(plain[1]),
        "temperature": fitted(rows, temperature="fit")(rows[1]),
        "Affine": fitted(rows, stages=[stages.Affine()])(rows[1]),
        "Stacked": fitted(rows, stages=[stages.Stacked()])(rows[1]),
    }
    labels, rule = rows[1].labels, ts.Conformal(scores.LAC(), alpha)
    row: Row = {
        name: float(metrics.mean_size(rule.calibrate(x.probs, labels)(x.probs))) for name, x in found.items()
    }
    row |= {f"on {name}": row["Stacked"] / row[name] - 1 for name in ("plain", "temperature")}
    softmax, stage = (
        float(metrics.aurc(found[x].uncertainty, found[x].probs.argmax(1) != labels))
        for x in ("plain", "Stacked")
    )
    return row | {"softmax": softmax, "stage": stage / softmax - 1}


def head(rows: Rows, kind: Callable[[], heads.Head], objective: Any, softmax: float, seeds: int) -> str:
    """The mean change in AURC, and how often the head was kept."""
    trainers = [ts.SeleTrainer(objective=objective, seed=seed, progress=False) for seed in range(seeds)]
    found = [fitted(rows, head=kind(), trainer=x).evaluate(rows[1]) for x in trainers]
    change = statistics.mean(one.aurc for one in found) / softmax - 1
    return f"{change:+.1%} ({sum(bool(one.summary.head_kept) for one in found)})"


def guarantees(rows: Rows, plain: Rows, alpha: float, risk: float, seeds: int) -> Row:
    def sets(masks: list[Tensor]) -> tuple[float, str]:
        mask = torch.cat(masks)
        size, coverage = metrics.mean_size(mask), metrics.coverage(mask, rows[1].labels.repeat(len(masks)))
        return float(size), f"{size:.3f} at {coverage:.1%}"

    def answers(found: list[ts.Evaluation]) -> str:
        accepted = statistics.mean(one.accept_rate for one in found)
        wrong = statistics.mean(one.accept_rate * (one.risk or 0) for one in found)
        return f"{accepted:.1%} at {wrong / accepted:.1%}" if accepted else "none"

    def autos(**target: Any) -> list[ts.SetClassifier]:
        return [ts.auto(None, rows[0], seed=seed, progress=False, **target) for seed in range(seeds)]

    lac = sets([fitted(plain, ts.Conformal(scores.LAC(), alpha))(plain[1]).mask])
    auto = sets([one(rows[1]).mask for one in autos(alpha=alpha)])
    selectors = [ts.Selector(risk=risk, delta=0.05, seed=seed) for seed in range(seeds)]
    row: Row = {"LAC": lac[1], "auto": auto[1], "change": auto[0] / lac[0] - 1}
    for library, methods in {"torchcp": peers.torchcp_sets, "mapie": peers.mapie_sets}.items():
        row[library] = None
        if find_spec(library) and rows[0] is plain[0]:
            found = {
                name: sets([mask])
                for name, mask in methods(
                    rows[0].logits.float(), rows[0].labels, rows[1].logits.float(), alpha
                )
            }
            best = min(found, key=found.__getitem__)
            row[library] = f"{found[best][1]} {best}"
    return row | {
        "selector": answers([fitted(plain, selector=x).evaluate(plain[1]) for x in selectors]),
        "auto(risk)": answers([one.evaluate(rows[1]) for one in autos(risk=risk)]),
    }


TABLES = {
    "Mean size at equal coverage": {
        **{name: (name, ".3f") for name in ("plain", "temperature", "Affine", "Stacked")},
        **{name: (name, "+.1%") for name in ("on plain", "on temperature")},
    },
    "Top-1 AURC, and in brackets how often a head was kept": {
        "softmax": ("softmax", ".2%"),
        "stage": ("stages.Stacked", "+.1%"),
        **{name: (name, "") for name in ("heads.Stacked", "by cross-entropy", "heads.Residual")},
    },
    "Mean size, at the coverage that a calibration gives": {
        **{name: (name, "") for name in ("LAC", "auto")},
        "change": ("change", "+.1%"),
        "torchcp": ("TorchCP's best", ""),
        "mapie": ("MAPIE's best", ""),
    },
    "Accepted under a certificate, at the risk that they had": {
        x: (x, "") for x in ("selector", "auto(risk)")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds, results = parser.parse_args().seeds, {}
    warnings.simplefilter("ignore")
    for name, rows, plain, alpha, risk in cases():
        row = probabilities(rows, plain, alpha)
        for column, kind, objective in [
            ("heads.Stacked", heads.Stacked, ts.sele_loss),
            ("by cross-entropy", heads.Stacked, F.binary_cross_entropy_with_logits),
            ("heads.Residual", heads.Residual, ts.sele_loss),
        ]:
            row[column] = head(rows, kind, objective, row["softmax"], seeds)
        results[name] = row | guarantees(rows, plain, alpha, risk, seeds)
    for heading, columns in TABLES.items():
        print(f"{heading}\n{ts.recipes.table(results, columns)}\n")


if __name__ == "__main__":
    main()

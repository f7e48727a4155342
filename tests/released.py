"""One classifier for every public part and kind of calibration, as the files in stored/f5ce5b4 hold them.

`python tests/released.py FOLDER` writes such files with the torchsets that it imports, so this module uses
public names alone. The files of a release are written once, by that release.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import torchsets as ts
from torchsets import heads, multilabel, rewards, scores

BLOCKS = ts.Taxonomy.from_paths(["x/a", "y/é 猫", "x/c", "z/d", "y/e"])
TREE = ts.Taxonomy.from_paths(["p/q/a", "p/q/b", "p/c", "r/d", "e"])
FIELDS = ("mask", "probs", "uncertainty", "accepted")


def network(channels_last=False):
    """From images [B, 1, 4, 4] to 5 logits, with weights that need no generator."""
    first = nn.Linear(4, 3) if channels_last else nn.Conv2d(1, 3, 3)
    model = nn.Sequential(first, nn.Tanh(), nn.Flatten(), nn.Linear(12, 5))
    for number, parameter in enumerate(model.parameters()):
        values = (torch.arange(parameter.numel()) * (7 + 4 * number) % 17 - 8) / 8
        parameter.data = values.view_as(parameter)
    return model


class Power(scores.Score):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def forward(self, probs):
        return probs**self.power


class FirstFeature(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, evidence):
        return evidence.features @ self.weight


def lac(**arguments):
    return ts.Conformal(scores.LAC(), 0.2, **arguments)


def rate(**arguments):
    return ts.Selector(accept_rate=0.7, **arguments)


def top(**arguments):
    return {"rule": rewards.TopK(1), "selector": rate()} | arguments


def frozen(*weights):
    layer = nn.Linear(len(weights), 1).requires_grad_(False)
    layer.weight.copy_(torch.tensor([weights]))
    layer.bias.zero_()
    return heads.FromFeatures(layer, residual=True)


def cases():
    """Fresh arguments of `SetClassifier` by name. `rows` names the data, and `own` what load asks for."""
    rules = {
        "additive": rewards.Additive(lambda m: torch.where(m == 2, torch.inf, 0.1 * m), [1, 2, 1, 0.5, 1]),
        "linear": rewards.Linear(0.2),
        "proportional": rewards.Proportional(0.2),
        "relative": rewards.Relative(0.5),
        "multiplicative": rewards.Multiplicative(lambda m: m**-0.7),
        "top_k": rewards.TopK(2),
        "reject": rewards.Reject(0.6),
        "f_beta": rewards.FBeta(1),
        "utility": rewards.Utility(1.6, 0.6),
        "discounted": rewards.Discounted(0.5, BLOCKS, 0.3),
        "mass": rewards.Mass(0.8),
        "indifference_zone": rewards.IndifferenceZone(0.5),
        "cost_matrix": rewards.CostMatrix((torch.arange(5)[:, None] - torch.arange(5)).abs()),
        "composite": rewards.Composite(TREE.cut(1), 0.05, 0.2),
        "hierarchical": rewards.Hierarchical(ts.Taxonomy.from_blocks([5, 2, 5, 2, 0]), 0.7, 0.4),
        "block_additive": rewards.BlockAdditive(BLOCKS, lambda k, j, o: 0.03 * j * (k + 1) + 0.1 * o),
        "block_multiplicative": rewards.BlockMultiplicative(BLOCKS, lambda k, j, o: 1 / (j + 2 * o), 3),
        "block_errors": rewards.BlockErrors(BLOCKS, lambda k, w, o, m: 0.05 * w + 0.1 * o + 0.01 * m),
        "node": rewards.Node(TREE, lambda m: m**-0.4),
        "tree_discounted": rewards.TreeDiscounted(TREE, 0.9, 0.8),
        "tree_constrained": rewards.TreeConstrained(TREE, 3, 1),
        "lac": lac(),
        "aps": ts.Conformal(scores.APS(), 0.2),
        "raps": ts.Conformal(scores.RAPS(0.05, 1), 0.2),
        "saps": ts.Conformal(scores.SAPS(0.2), 0.2),
        "composite_score": ts.Conformal(scores.Composite(BLOCKS, 0.25), 0.2),
        "ancestor": ts.Conformal(scores.Ancestor(TREE), 0.2),
        "randomized_score": ts.Conformal(scores.APS(randomized=True), 0.2),
        "delta": lac(delta=0.1, non_empty=True),
        "by_class": lac(by="class", min_rows=30),
        "by_block": lac(by=BLOCKS),
        "by_ids": lac(by=[0, 1, 0, 1, 2]),
        "by_cluster": lac(by="cluster"),
        "by_group": lac(by="group"),
        "tuned": ts.Conformal(ts.Tuned([scores.APS(), scores.LAC()], rewards.FBeta(1)), 0.2),
        "weighted": ts.WeightedConformal(scores.LAC(), 0.2),
        "class_weights": ts.WeightedConformal(scores.LAC(), 0.2, class_weights=range(1, 6)),
        "covariates": ts.CovariateConformal(scores.LAC(), 0.2, log=True),
        "average_size": ts.AverageSize(scores.APS(), 2),
    }
    label_rules = {
        "labels_additive": multilabel.Additive(lambda m: 0.1 * m),
        "labels_multiplicative": multilabel.Multiplicative(lambda m: 0.8**m),
        "labels_conformal": multilabel.Conformal(0.2),
        "labels_conformal_share": multilabel.Conformal(0.2, control="share"),
        "labels_exact_match": multilabel.ExactMatch(),
        "labels_f_measure": multilabel.FMeasure(),
        "labels_hamming": multilabel.Hamming(),
    }
    every_head = {
        "head_residual": heads.Residual(4, memory=60),
        "head_linear": heads.Linear(),
        "head_quadratic": heads.Quadratic(),
        "head_plug_in": heads.PlugIn(),
        "head_margin": heads.Margin(),
        "head_entropy": heads.Entropy(),
        "head_max_logit": heads.MaxLogit(2),
    }
    selectors = {
        "selector_cost": ts.Selector(cost=0.3),
        "selector_true_risk": ts.Selector(cost=0.3, true_risk=True),
        "selector_risk": ts.Selector(risk=0.4, delta=None),
        "selector_certified": ts.Selector(risk=0.55, delta=0.2),
        "selector_max_loss": ts.Selector(risk=0.55, delta=0.2, max_loss=1),
        "selector_randomized": rate(randomized=True),
    }
    images = {"model": network(), "rows": "images"}
    return {
        **{name: {"rule": rule, "selector": rate()} for name, rule in rules.items()},
        **{name: top(rule=rule, outputs="multilabel", rows="tags") for name, rule in label_rules.items()},
        **{name: top(head=head) for name, head in every_head.items()},
        **{name: top(selector=selector) for name, selector in selectors.items()},
        "head_frozen": top(head=frozen(1, -0.25), own="head"),
        "own_head": top(head=FirstFeature(), own="head"),
        "own_score": {"rule": ts.Conformal(Power(2), 0.2), "own": "rule"},
        "nothing_to_calibrate": {"rule": rewards.FBeta(1), "classes": list("vwxyz")},
        "loss_top1": {"rule": lac(), "selector": rate(), "loss": "top1"},
        "loss_reward": {"rule": lac(), "selector": rate(), "loss": rewards.Linear(0.1)},
        "temperature": {"rule": lac(), "temperature": 0.5},
        "priors": {"rule": lac(), "priors": range(1, 6), "model_priors": [1] * 5},
        "everything": top(rule=lac(), head=heads.Linear(), temperature="fit", seed=3),
        "float64_probs": top(rule=lac(), outputs="probs", rows="probs"),
        "label_probs": {
            "rule": multilabel.Conformal(0.2),
            "outputs": "multilabel_probs",
            "rows": "tag_probs",
        },
        "units": top(rule=lac(), rows="units"),
        "views": {"rule": lac(), "views": ts.views.images(3), **images},
        "layers": top(head=heads.Linear(), features=["3", "1"], **images),
        "channels_last": top(head=frozen(2), features=["1"], model=network(True), rows="images", own="head"),
    }


def build(name):
    """The unfitted classifier of a case, the name of its rows, and what `load` must be given."""
    arguments = cases()[name]
    rows, own = arguments.pop("rows", "logits"), arguments.pop("own", None)
    trainer = ts.SeleTrainer(epochs=12, lr=0.1, weight_decay=0.01, validation=0.4, progress=False)
    classifier = ts.SetClassifier(arguments.pop("model", None), **arguments, trainer=trainer, progress=False)
    return classifier, rows, {"model": classifier.model} | ({own: getattr(classifier, own)} if own else {})


def generate(count):
    """Where the first feature is high, the label is wrong: a head can learn that."""
    logits, features, images = 3 * torch.randn(count, 5), torch.randn(count, 2), torch.randn(count, 1, 4, 4)

    def labels(logits, wrong):
        return torch.where(wrong, logits.topk(2).indices[:, 1], logits.argmax(1))

    return {
        "logits": logits,
        "features": features,
        "labels": labels(logits, features[:, 0] > 0.3),
        "tags": torch.rand(count, 5) < logits.sigmoid(),
        "images": images,
        "image_labels": labels(network()(images), network()[:2](images)[:, 0, 0, 0] > 0),
        "group": torch.randint(3, (count,)),
        "weight": 0.5 + torch.rand(count),
        "covariates": torch.rand(count, 2),
        "cost": torch.rand(count) / 3,
    }


def data(columns, rows):
    """What to fit on, or to predict from."""
    logits, labels = columns["logits"], columns["labels"]
    if rows == "images":
        return [(columns["images"], columns["image_labels"])]
    per_row = {name: columns[name] for name in ("group", "weight", "covariates", "cost")}
    return ts.Outputs(
        **{
            "logits": {"logits": logits, "labels": labels, "features": columns["features"]},
            "units": {"logits": logits, "labels": labels, "units": torch.arange(len(labels)) // 3},
            "probs": {"probs": logits.double().softmax(1), "labels": labels},
            "tags": {"logits": logits, "labels": columns["tags"]},
            "tag_probs": {"probs": logits.sigmoid(), "labels": columns["tags"]},
        }[rows],
        per_row=per_row,
    )


def predict(classifier, columns, rows):
    prediction = classifier(columns["images"] if rows == "images" else data(columns, rows))
    return {field: getattr(prediction, field) for field in FIELDS}


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    heldout, new = generate(300), generate(24)
    save_file(heldout, folder / "heldout.safetensors")
    save_file(new, folder / "new.safetensors")
    for name in cases():
        classifier, rows, _ = build(name)
        ts.save(classifier.fit(data(heldout, rows)), folder / f"{name}.predictor.safetensors")
        found = {f"state.{key}": x for key, x in classifier.state_dict().items()}
        found |= predict(classifier, new, rows)
        summary = classifier.summary
        figures = repr((summary.rows, summary.coverage, summary.risk, summary.head_kept, summary.temperature))
        save_file(
            {key: x.contiguous().clone() for key, x in found.items()},
            folder / f"{name}.expected.safetensors",
            {"summary": figures},
        )
        print(name, figures)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""Each library's way from logits to sets. The peers are imported only here, and are no dependencies."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import Mock

import torch
from torch import Tensor
from torch.nn import functional as F

import torchsets as ts
import workload


@dataclass
class Method:
    predict: Callable[[Tensor], object]  # What is timed.
    sets: Callable[[Tensor], Tensor] | None  # Masks that should equal torchsets', if it has that method.
    calibrate: Callable[[], object] | None = None
    overhead: Callable[[Tensor], object] | None = None  # Work in `predict` that is not held against it.


def torchsets(name: str, logits: Tensor, labels: Tensor) -> Method:
    classifier = ts.SetClassifier(None, workload.rule(name))

    def calibrate() -> ts.SetClassifier:
        return classifier.calibrate(ts.Outputs(logits=logits, labels=labels))

    return Method(calibrate(), lambda z: classifier(z).mask, calibrate)


def torchcp(name: str, logits: Tensor, labels: Tensor) -> Method:
    sys.modules.setdefault("torchsort", Mock())  # Compiled, and used only by a training loss.
    from torchcp.classification import predictor, score

    function = {
        "LAC": score.LAC,
        "APS": lambda: score.APS(randomized=False),
        "APS, randomized": lambda: score.APS(randomized=True),
        "RAPS": lambda: score.RAPS(randomized=False, penalty=0.01, kreg=1),
    }[name]()
    peer = predictor.SplitPredictor(function, alpha=0.1, device=logits.device)
    peer.calculate_threshold(logits, labels)

    def one_class_later(z: Tensor) -> Tensor:
        """Its APS and RAPS stop one class before ours, at the same threshold and with k one less."""
        rule: Any = workload.rule(name)
        mask = peer.predict_with_logits(z, 1 - rule.calibrate(logits.softmax(1), labels).threshold).bool()
        return mask.scatter(1, z.masked_fill(mask, -torch.inf).argmax(1, keepdim=True), True)

    sets = {"LAC": peer.predict_with_logits, "APS, randomized": None}.get(name, one_class_later)
    return Method(peer.predict_with_logits, sets, lambda: peer.calculate_threshold(logits, labels))


def mapie(name: str, logits: Tensor, labels: Tensor) -> Method:
    from mapie.classification import SplitConformalClassifier

    from mapie_lac import Stored

    def probs(z: Tensor) -> Any:
        return z.softmax(1).cpu().numpy()

    def calibrate() -> Any:
        peer = SplitConformalClassifier(Stored().fit(logits), 0.9, name.lower(), prefit=True, random_state=0)
        return peer.conformalize(probs(logits), labels.cpu().numpy())

    def predict(z: Tensor) -> Tensor:
        return torch.from_numpy(peer.predict_set(probs(z))[1][..., 0])

    peer = calibrate()
    # Its APS always draws at random in calibration, so there are no equal sets to expect.
    return Method(predict, predict if name == "LAC" else None, calibrate)


def setvaluedprediction(name: str, logits: Tensor, labels: Tensor) -> Method:
    from svp._utils import _C  # Compiled at first use. The package's own import of it fails in this torch.

    classes = logits.shape[1]
    peer = _C.SVP(classes, classes, [])
    peer.to(logits.device)
    # It insists on a linear layer of its own, so that is the identity, and its time is taken off.
    weight, bias = (x.requires_grad_(False) for x in peer.parameters())
    weight.copy_(torch.eye(classes))
    bias.zero_()

    def predict(z: Tensor) -> list[list[int]]:
        return peer.predict_set_fb(z, 1, classes)

    def sets(z: Tensor) -> Tensor:
        return torch.stack([torch.tensor(row).bincount(minlength=classes) for row in predict(z)])

    return Method(predict, sets, overhead=lambda z: F.linear(z, weight, bias))


def torchcp_sets(logits: Tensor, labels: Tensor, new: Tensor, alpha: float) -> Iterator[tuple[str, Tensor]]:
    """Each score's sets for `new`; also after a temperature ("+T") from a fifth of the rows."""
    sys.modules.setdefault("torchsort", Mock())
    from torchcp.classification import predictor, score

    fifth = len(labels) // 5
    scaled = ts.SetClassifier(None, ts.rewards.TopK(1), temperature="fit")
    fitted = scaled.fit(ts.Outputs(logits=logits[:fifth], labels=labels[:fifth])).summary.temperature or 1
    functions = [
        score.LAC(),
        score.APS(),
        score.RAPS(penalty=0.01, kreg=1),
        score.SAPS(),
        score.TOPK(),
        score.Margin(),
    ]
    for function in functions:
        for suffix, temperature, start in [("", 1, 0), ("+T", fitted, fifth)]:
            torch.manual_seed(0)
            peer = predictor.SplitPredictor(function, alpha=alpha, device=logits.device)
            peer.calculate_threshold(logits[start:] / temperature, labels[start:])
            yield type(function).__name__ + suffix, peer.predict_with_logits(new / temperature).bool()


def mapie_sets(logits: Tensor, labels: Tensor, new: Tensor, alpha: float) -> Iterator[tuple[str, Tensor]]:
    from mapie.classification import SplitConformalClassifier

    from mapie_lac import Stored

    for name in ("lac", "aps", "raps", "top_k"):
        peer = SplitConformalClassifier(Stored().fit(logits), 1 - alpha, name, prefit=True, random_state=0)
        peer.conformalize(logits.softmax(1).numpy(), labels.numpy())
        options = {"include_last_label": "randomized"} if name.endswith("aps") else None
        yield name, torch.from_numpy(peer.predict_set(new.softmax(1).numpy(), options)[1][..., 0])

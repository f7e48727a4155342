"""The accumulating metrics, in the real library, against the plain functions on all rows."""

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy

import torchsets as ts
from samples import honest, tagged
from torchsets import metrics
from torchsets.torchmetrics import AURC, AcceptRate, Coverage, MeanClassCoverage, MeanSize, SelectiveRisk


def collection():
    both = {
        f"{kind.__name__} {loss}": kind(loss) for kind in (SelectiveRisk, AURC) for loss in ("top1", "miss")
    }
    plain = {type(x).__name__: x for x in (Coverage(), MeanClassCoverage(6), MeanSize(), AcceptRate())}
    return MetricCollection(plain | both)


def expected(p, labels):
    truth = labels if labels.ndim == 2 else torch.nn.functional.one_hot(labels, 6).bool()
    losses = {"top1": ~truth[range(len(p)), p.probs.argmax(1)], "miss": (truth & ~p.mask).any(1)}
    found = {
        "Coverage": metrics.coverage(p.mask, labels),
        "MeanClassCoverage": metrics.mean_class_coverage(p.mask, labels),
        "MeanSize": metrics.mean_size(p.mask),
        "AcceptRate": p.accepted.double().mean(),
    }
    for name, x in losses.items():
        found |= {
            f"SelectiveRisk {name}": x[p.accepted].double().mean(),
            f"AURC {name}": metrics.aurc(p.uncertainty, x),
        }
    return pytest.approx(as_floats(found))


def as_floats(results):
    return {name: float(x) for name, x in results.items()}


@pytest.mark.parametrize("multilabel", [False, True])
def test_uneven_batches_add_up_to_the_whole(multilabel, device):
    source, rule = (
        (tagged, ts.multilabel.Conformal(0.3)) if multilabel else (honest, ts.Conformal(ts.scores.LAC(), 0.1))
    )
    options = {"selector": ts.Selector(accept_rate=0.6), "outputs": "multilabel" if multilabel else "logits"}
    rows = source(400)
    p, labels = (
        ts.SetClassifier(None, rule, **options).fit(source(600))(rows).to(device),
        rows.labels.to(device),
    )
    # On this first row all agree, which is when a collection takes metrics to be the same.
    alike = p.accepted & (
        (labels == p.mask).all(1) if multilabel else (labels == p.probs.argmax(1)) & (p.mask.sum(1) == 1)
    )
    order = alike.argsort(descending=True)
    assert alike.any()
    each = collection().to(device)
    for own in order.split([1, 0, 99, 300]):
        each.update(p[own], labels[own])
    assert as_floats(each.compute()) == expected(p, labels)
    each.reset()
    each(p[:100], labels[:100])
    assert as_floats(each(p[100:], labels[100:])) == expected(p[100:], labels[100:])
    assert as_floats(each.compute()) == expected(p, labels)


def test_beside_the_librarys_own_metrics():
    rows = honest(50)
    p = ts.SetClassifier(None, ts.rewards.TopK(1))(rows)
    each = MetricCollection([MulticlassAccuracy(6, average="micro"), Coverage()])
    found = each(prediction=p, preds=p.probs, target=rows.labels)
    assert float(found["Coverage"]) == pytest.approx(float(found["MulticlassAccuracy"]))


def test_nothing_accepted_is_nan_and_mistakes_are_named():
    rows = honest(5)
    p = ts.SetClassifier(None, ts.rewards.TopK(1))(rows)
    p.accepted[:] = False
    assert SelectiveRisk()(p, rows.labels).isnan() and AURC()(p[:0], rows.labels[:0]).isnan()
    with pytest.raises(TypeError, match="takes a Prediction"):
        SelectiveRisk()(p.mask, rows.labels)
    with pytest.raises(TypeError, match="mask must be boolean"):
        Coverage()(p.probs, rows.labels)
    with pytest.raises(ValueError, match="num_classes"):
        MeanClassCoverage(3)(p, rows.labels)
    with pytest.raises(ValueError, match="'top1' or 'miss'"):
        AURC("regret")

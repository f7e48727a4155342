"""Labels that favour the rejected rows, as those from reviews do."""

import pytest
import torch

import torchsets as ts
from samples import draw, honest

pytestmark = pytest.mark.filterwarnings("ignore:.*no random sample")


def rows(count):
    """A tenth of them are guesses, and the others are sure."""
    logits = 0.1 * torch.randn(count, 6)
    logits[range(count), torch.randint(6, (count,))] += 12 * (torch.rand(count) < 0.9)
    return ts.Outputs(logits=logits, labels=draw(logits.softmax(1)))


@pytest.fixture(scope="module")
def classifier():
    rule, selector = ts.Conformal(ts.scores.LAC(), 0.09), ts.Selector(accept_rate=0.9, delta=None)
    return ts.SetClassifier(None, rule, selector=selector, loss="top1").calibrate(rows(20000))


def watched(classifier, kept, wrong=0.0):
    """Every rejected row has a label, and each accepted one with its chance in `kept`."""
    monitor, new = ts.Monitor(classifier), rows(len(kept))
    prediction, labels = classifier(new), (new.labels + (torch.rand(len(kept)) < wrong)) % 6
    labels[prediction.accepted & (torch.rand(len(kept)) >= kept)] = -1
    for part in torch.arange(len(kept)).split(50):
        monitor.update(prediction[part], labels[part])
    return monitor


@pytest.mark.parametrize("early, later", [(0.5, 0.5), (0.1, 0.1), (0, 0), (1, 0.2)])
def test_they_raise_no_false_alarm(classifier, early, later):
    monitor = watched(classifier, torch.tensor([early, later]).repeat_interleave(2500))
    assert not monitor.alarm and "no random sample" in monitor.summary


def test_they_still_show_more_misses(classifier):
    assert [x["what"] for x in watched(classifier, torch.full([3000], 0.3), wrong=0.15).findings] == [
        "misses"
    ]


def test_the_summary_names_a_bound_that_is_not_proven():
    plain, by_class = (
        ts.Monitor(ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1, by=by)).calibrate(honest(900)))
        for by in (None, "class")
    )
    assert "approximate" not in plain.summary
    assert "an approximate bound for the set sizes and for the coverage." in by_class.summary

"""A batch in pieces, each on a core of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchsets as ts
from torchsets.data import _cores


@pytest.fixture
def classifier(monkeypatch):
    monkeypatch.setattr(_cores, "_PIXELS", 2 * 32 * 32)
    model, before = ts.pretrained("timm:test_resnet", size=32, untrained=True), torch.get_num_threads()
    yield ts.SetClassifier(model, ts.rewards.TopK(1), features=model.last_layer, progress=False)
    torch.set_num_threads(before)


def test_the_result_is_the_models_on_any_number_of_cores(classifier):
    x, model, found = torch.randn(7, 3, 32, 32), classifier.model, []
    for cores in (1, 2):
        torch.set_num_threads(cores)
        found.append(classifier.collect([x]))
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == cores
    assert torch.equal(found[0].logits, found[1].logits) and torch.equal(found[0].features, found[1].features)
    torch.testing.assert_close(found[1].logits, model(x))
    torch.testing.assert_close(found[1].logits, model.fc(found[1].features))
    assert all(weight.is_contiguous() for weight in model.parameters())
    _cores.arrange_weights(model)
    arranged = classifier.collect([x])
    assert torch.equal(arranged.logits, found[0].logits) and arranged.origin == found[0].origin
    assert not all(weight.is_contiguous() for weight in model.parameters())


def test_a_hook_of_the_users_sees_the_whole_batch(classifier):
    seen = []
    classifier.model.conv1.register_forward_hook(lambda _, args, out: seen.append(out))
    classifier(torch.randn(7, 3, 32, 32))
    assert [(len(x), x.is_contiguous()) for x in seen] == [(7, True)]

"""Features from models that are wrapped or compiled, and from layers with positions or padding."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import torchsets as ts


def features_of(model, layers, x):
    classifier = ts.SetClassifier(model, ts.rewards.TopK(1), features=layers, progress=False)
    return classifier.collect([x]).features


def compiled(model, x, in_place=False):
    if in_place:
        model.compile(backend="eager")
    model = model if in_place else torch.compile(model, backend="eager")
    with torch.no_grad():
        model(x)
    return model


WRAPPERS = {
    "compiled": compiled,
    "compiled in place": lambda model, x: compiled(model, x, in_place=True),
    "parallel": lambda model, x: nn.DataParallel(model),
    "both": lambda model, x: compiled(nn.DataParallel(model), x),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model_gives_the_features_of_the_plain_one(wrapper, device):
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3)).eval().to(device)
    x = torch.randn(9, 5, device=device)
    plain, wrapped = model[:2](x).detach().cpu(), WRAPPERS[wrapper](model, x)
    for name in ("2", [name for name, _ in wrapped.named_modules()][-1]):
        torch.testing.assert_close(features_of(wrapped, name, x), plain)


def input_of(model, name, x):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
        model.eval()(x)
    return seen[0].detach()


def timm_swin():
    sizes = {"img_size": 32, "embed_dim": 4, "depths": (1, 1), "num_heads": (1, 1), "window_size": 2}
    return timm.models.SwinTransformer(num_classes=3, **sizes)


def vision_swin():
    return torchvision.models.SwinTransformer([4, 4], 4, [1, 1], [1, 1], [2, 2], num_classes=3)


@pytest.mark.parametrize(
    ("build", "layer", "positions"),
    [
        (timm_swin, "head", (1, 2)),
        (timm_swin, "layers.1", (1, 2)),
        (vision_swin, "norm", (1, 2)),
        (vision_swin, "permute", (1, 2)),
        (vision_swin, "avgpool", (2, 3)),
        (lambda: timm.create_model("test_convnext"), "head", (2, 3)),
        (lambda: timm.create_model("test_resnet"), "global_pool", (2, 3)),
        (lambda: timm.create_model("test_vit", img_size=32), "norm", (1,)),
    ],
)
def test_a_layer_is_pooled_over_its_positions(build, layer, positions):
    model, x = build(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(features_of(model, [layer], x), input_of(model, layer, x).mean(positions))


@pytest.mark.parametrize("layers", [["bert.pooler"], "bert.pooler", ["bert.encoder.layer.0", "classifier"]])
def test_padding_changes_nothing(layers):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))
    ids, lengths = torch.randint(1, 20, (3, 8)), [8, 2, 5]
    mask = (torch.arange(8) < torch.tensor(lengths)[:, None]).long()
    alone = [
        features_of(model, layers, {"input_ids": ids[[row], :length], "attention_mask": mask[[row], :length]})
        for row, length in enumerate(lengths)
    ]
    padded = features_of(model, layers, {"input_ids": ids * mask, "attention_mask": mask})
    torch.testing.assert_close(padded, torch.cat(alone))

"""A fitted classifier, with its model, through torch.export, ONNX and torch.compile."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsets as ts
from samples import distorted, draw, every_score, keep_head, votes
from torchsets import heads, multilabel, rewards, scores, stages
from torchsets._parts.part import title

pytestmark = pytest.mark.slow

N = 7
TAXONOMY = ts.Taxonomy.from_paths(f"{block}/{name}" for block, name in zip("xyxzyxy", "abcdefg", strict=True))
FIELDS = ("mask", "probs", "uncertainty", "accepted")
BATCH = ({0: torch.export.Dim("batch")},)

RULES = [
    rewards.Additive(lambda m: torch.where(m == 2, torch.inf, 0.1 * m), range(1, N + 1)),
    rewards.Linear(0.2),
    rewards.Proportional(0.2),
    rewards.Relative(0.5),
    rewards.Multiplicative([0, 1, 0.2, 0.6, 0, 0, 0, 0.4]),
    rewards.TopK(2),
    rewards.Reject(0.5),
    rewards.FBeta(1),
    rewards.Utility(1.6, 0.6),
    rewards.Discounted(0.5),
    rewards.Mass(0.8),
    rewards.IndifferenceZone(0.5),
    rewards.CostMatrix((torch.arange(N)[:, None] - torch.arange(N)).abs()),
    rewards.Node(TAXONOMY),
    rewards.Composite(TAXONOMY, 0.05, 0.2),
    rewards.Hierarchical(TAXONOMY, 0.7, 0.4),
    *(ts.Conformal(score, 0.2) for score in every_score(TAXONOMY)),
    ts.Conformal(scores.APS(), 0.2, by="class", non_empty=True),
    ts.Conformal(ts.Tuned([scores.LAC(), scores.APS()]), 0.2),
    ts.Conformal(scores.Prevalence(range(1, N + 1)), 0.3, average="macro"),
    ts.AverageSize(scores.LAC(), 2),
]
HEADS = [
    heads.Residual(),
    heads.Stacked(),
    heads.Linear(),
    heads.Quadratic(),
    heads.FromFeatures(nn.Linear(4, 1), residual=True),
    heads.PlugIn(),
    heads.Margin(),
    heads.Entropy(),
    heads.MaxLogit(),
    heads.MaxLogit(3),
]


def images(rows):
    return 4 * torch.randn(rows, 1, 6, 6)


def with_model(rule, **more):
    model = nn.Sequential(
        nn.Conv2d(1, 1, 3), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(16, 4), nn.Linear(4, N)
    )
    x = images(600)
    with torch.no_grad():
        labels = draw(model.eval()(x).softmax(1))
    if more.get("outputs") == "multilabel":
        labels = torch.rand(600, N) < 0.3
    trainer = ts.SeleTrainer(epochs=3, weight_decay=0.1, progress=False)
    classifier = ts.SetClassifier(
        model.train(), rule, selector=ts.Selector(accept_rate=0.7), trainer=trainer, progress=False, **more
    )
    return classifier.fit(DataLoader(TensorDataset(x, labels), 200)).eval()


def with_head(head):
    classifier = with_model(rewards.TopK(1), head=head, features="4")
    if classifier.summary.head_kept is not None:
        # Nothing here can beat the plug-in risk, and it is the head's arithmetic that is to be exported.
        keep_head(classifier)
        for parameter in head.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        classifier.calibrate([(images(200), torch.randint(N, (200,)))])
    return classifier


def assert_same(found, expected):
    for name in FIELDS:
        torch.testing.assert_close(found[name], getattr(expected, name), atol=1e-5, rtol=1e-4)


def assert_exports(classifier, batch):
    program = torch.export.export(classifier, (batch(5),), dynamic_shapes=BATCH)
    inputs = [batch(1), batch(60)]
    for x in inputs:
        assert_same(vars(program.module()(x)), classifier(x))
    torch.compiler.reset()
    compiled = torch.compile(classifier, fullgraph=True, backend="eager")
    assert_same(vars(compiled(inputs[1])), classifier(inputs[1]))
    options = {"dynamic_shapes": BATCH, "output_names": FIELDS, "verbose": False}
    graph = torch.onnx.export(classifier, (batch(5),), **options).model_proto
    session = pytest.importorskip("onnxruntime").InferenceSession(graph.SerializeToString())
    for x in inputs:
        found = session.run(FIELDS, {"x": x.numpy()})
        assert_same(dict(zip(FIELDS, map(torch.from_numpy, found), strict=True)), classifier(x))


@pytest.mark.parametrize("rule", RULES, ids=title)
def test_rules_export_and_keep_their_ties(rule):
    rows = votes(600, N, 8)
    selector = ts.Selector(accept_rate=0.7)
    classifier = ts.SetClassifier(nn.Identity(), rule, outputs="probs", selector=selector)
    classifier.calibrate(ts.Outputs(probs=rows, labels=draw(rows)))
    assert_exports(classifier.eval(), lambda rows: votes(rows, N, 8))


@pytest.mark.parametrize("head", HEADS, ids=title)
def test_heads_export_with_their_model(head):
    assert_exports(with_head(head), images)


def test_a_compiled_pass_leaves_the_hooks_of_the_model():
    classifier, calls = with_head(heads.Linear()), []
    layer = classifier.model[4]
    table = layer._forward_pre_hooks
    torch.compiler.reset()
    torch.compile(classifier, fullgraph=True, backend="eager")(images(5))
    assert layer._forward_pre_hooks is table and not table
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.compiler.reset()
    torch.compile(classifier, fullgraph=True, backend="eager")(images(5))
    assert calls == [1] and len(table) == 1 and not layer._forward_pre_hooks_with_kwargs


def test_views_temperature_and_priors_export():
    more = {"views": ts.views.images(3), "temperature": "fit", "priors": range(N), "model_priors": [1] * N}
    assert_exports(with_model(rewards.FBeta(1), **more), images)


@pytest.mark.parametrize(
    "rule",
    [multilabel.Conformal(0.2), multilabel.Hamming(), multilabel.Additive(lambda m: 0.1 * m)],
    ids=title,
)
def test_multilabel_rules_export(rule):
    assert_exports(with_model(rule, outputs="multilabel"), images)


def test_a_rule_that_never_ran_exports_and_still_runs():
    assert_exports(
        ts.SetClassifier(nn.Linear(3, N), rewards.FBeta(2)).eval(), lambda rows: torch.randn(rows, 3)
    )


def test_a_saved_program_keeps_names_and_values_per_row(tmp_path):
    class WithCost(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = ts.SetClassifier(None, rewards.Linear(0.1), classes=TAXONOMY.names)

        def forward(self, x, cost):
            return self.inner(x, cost=cost)

    classifier = WithCost()
    x, cost = torch.randn(9, N), torch.rand(9) / 3
    torch.export.save(
        torch.export.export(classifier, (x, cost), dynamic_shapes=BATCH * 2), tmp_path / "a.pt2"
    )
    again = torch.export.load(tmp_path / "a.pt2").module()
    assert again(x[:4], cost[:4]).names() == classifier(x[:4], cost[:4]).names()


def test_the_default_compiler_gives_the_same_sets():
    torch.compiler.reset()
    classifier = with_model(ts.Conformal(scores.APS(), 0.2), head=heads.Margin())
    compiled = torch.compile(classifier, fullgraph=True)
    for x in (images(30), images(11)):
        assert_same(vars(compiled(x)), classifier(x))


@pytest.mark.parametrize(
    "rule",
    [
        rewards.TreeConstrained(TAXONOMY, 3, 2),
        rewards.Discounted(0.5, TAXONOMY, 0.5),
        ts.Conformal(scores.APS(randomized=True), 0.1),
    ],
    ids=title,
)
def test_the_rest_is_refused_by_export_and_left_to_python_by_compile(rule):
    classifier, x = with_model(rule), images(5)
    with pytest.raises(TypeError, match="cannot be exported; export the model alone"):
        torch.export.export(classifier, (x,))
    torch.compiler.reset()
    expected = copy.deepcopy(classifier)(x)
    assert_same(vars(torch.compile(classifier, backend="eager")(x)), expected)


def test_a_stale_threshold_is_refused_there_too():
    classifier, x = with_model(ts.Conformal(scores.LAC(), 0.1)), images(5)
    torch.compiler.reset()
    compiled = torch.compile(classifier, backend="eager")
    compiled(x)
    rows = votes(100, N)
    classifier.rule.calibrate(rows, draw(rows))
    with pytest.raises(ts.NotCalibratedError, match="out of date"):
        torch.export.export(classifier, (x,))
    with pytest.raises(ts.NotCalibratedError, match="out of date"):
        compiled(x)


def test_changed_weights_are_noticed_there_too():
    classifier, x = with_model(ts.Conformal(scores.LAC(), 0.1)), images(5)
    torch.compiler.reset()
    compiled = torch.compile(classifier, backend="eager", fullgraph=True)
    compiled(x)
    torch.export.export(classifier, (x,), strict=True)
    classifier.model[4].weight.data.mul_(2)
    other = copy.deepcopy(classifier)
    with pytest.raises(ts.NotCalibratedError, match="model's weights changed"):
        compiled(x)
    for strict in (False, True):
        with pytest.raises((ts.NotCalibratedError, RuntimeError), match="model's weights changed"):
            torch.export.export(copy.deepcopy(other), (x,), strict=strict)


@pytest.mark.parametrize(
    "rule",
    [
        ts.Conformal(scores.LAC(), 0.2, by="group"),
        ts.WeightedConformal(scores.LAC(), 0.2),
        ts.CovariateConformal(scores.LAC(), 0.2, log=True),
    ],
    ids=title,
)
def test_rules_with_values_per_row(rule):
    class WithValues(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = ts.SetClassifier(None, rule)

        def forward(self, x):
            return self.inner(x, **values(x))

    def values(x):
        return {rule.per_row[0]: (x[:, 0] > 0).long()}

    classifier, x = WithValues().eval(), torch.randn(400, N)
    classifier.inner.calibrate(ts.Outputs(logits=x, labels=draw(x.softmax(1)), per_row=values(x)))
    assert_exports(classifier, lambda rows: torch.randn(rows, N))


def test_stages_export():
    rows = distorted(4000, informed=True)
    model = nn.Sequential(nn.Linear(12, 6, bias=False))
    model[0].weight.data = torch.eye(6, 12)
    both = [stages.Affine(), stages.Stacked()]
    classifier = ts.SetClassifier(model, ts.Conformal(scores.LAC(), 0.2), stages=both, features="0")
    classifier.fit([(torch.cat([rows.logits, rows.features], 1), rows.labels)]).eval()
    assert "ridge" in classifier.summary.text and "and the features" in classifier.summary.text
    assert_exports(classifier, lambda rows: 2 * torch.randn(rows, 12))


def test_the_triage_exports():
    model, x = nn.Linear(4, N), 4 * torch.randn(2000, 4)
    classifier = ts.SetClassifier(
        model,
        ts.Conformal(scores.LAC(), 0.2, by="accepted", non_empty=True),
        selector=ts.Selector(risk=0.3, delta=0.2, by=TAXONOMY),
        loss="top1",
        unknown=ts.Unknown(0.1),
    )
    classifier.fit([(x, draw((2 * model(x)).softmax(1)))]).eval()
    assert 0.1 < classifier(x).accepted.float().mean() < 0.95
    assert_exports(classifier, lambda rows: 4 * torch.randn(rows, 4))

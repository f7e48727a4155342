"""Only some classes can occur: for all rows, or for each."""

import math

import pytest
import torch

import torchsets as ts
from classifier.test_export import RULES, TAXONOMY, N
from samples import draw, honest, tagged, votes
from torchsets import multilabel, rewards, scores
from torchsets._parts.part import title

SOME = [1, 2, 5]
MASK = torch.isin(torch.arange(N), torch.tensor(SOME))


def lac(alpha=0.1, **more):
    return ts.Conformal(scores.LAC(), alpha, **more)


def within(rows, stray=0.0, per_row=False):
    """The true class is an allowed one, but for the fraction `stray`."""
    logits, allowed = 2 * torch.randn(rows, N), MASK.expand(rows, N)
    if per_row:
        allowed = torch.rand(rows, N).argsort(1) < 3
    is_stray = torch.rand(rows, 1) < stray
    labels = draw(logits.masked_fill(allowed == is_stray, -math.inf).softmax(1))
    return ts.Outputs(logits=logits, labels=labels, per_row={"allowed": allowed} if per_row else None)


MORE = [
    rewards.TopK(6),
    rewards.Node(TAXONOMY, lambda m: m**-0.2),
    rewards.TreeConstrained(TAXONOMY, 4, 2),
    rewards.Discounted(0.5, TAXONOMY, 0.5),
    ts.Conformal(scores.APS(randomized=True), 0.1),
    ts.WeightedConformal(scores.LAC(), 0.1, class_weights=range(1, N + 1)),
    lac(by="cluster"),
]


@pytest.mark.parametrize("rule", [*RULES, *MORE], ids=title)
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.filterwarnings("ignore:alpha=.* needs")
def test_every_rule_renormalises_and_clears(rule, per_row, tmp_path):
    classifier = ts.SetClassifier(None, rule, allowed=None if per_row else SOME).calibrate(
        within(400, 0, per_row)
    )
    test = within(200, 0, per_row)
    allowed = test.per_row["allowed"] if per_row else MASK
    found, kept = classifier(test), test.logits.softmax(1) * allowed
    torch.testing.assert_close(found.probs, kept / kept.sum(1, keepdim=True))
    assert not (found.mask & ~allowed).any() and not (found.probs * ~allowed).any()
    if not isinstance(rule, rewards.CostMatrix) and not getattr(rule, "non_empty", False):
        assert torch.equal(found.mask, rule(found.probs) & allowed)
    ts.save(classifier, tmp_path / "file")
    assert torch.equal(ts.load(tmp_path / "file")(test.logits, **test.per_row).mask, found.mask)


@pytest.mark.parametrize(
    "rule",
    [
        lac(0.2),
        ts.Conformal(scores.RAPS(0.3, 0), 0.2),
        ts.Conformal(scores.SAPS(0.3, randomized=True), 0.2),
        ts.Conformal(ts.Tuned([scores.LAC(), scores.APS()]), 0.2),
        ts.WeightedConformal(scores.LAC(), 0.2, class_weights=[1] * N),
    ],
    ids=title,
)
@pytest.mark.parametrize("per_row", [False, True])
def test_rows_whose_label_is_not_allowed_count_as_misses(rule, per_row):
    classifier = ts.SetClassifier(None, rule, allowed=None if per_row else SOME)
    found = [
        classifier.calibrate(within(600, 0.08, per_row)).evaluate(within(2000, 0.08, per_row))
        for _ in range(12)
    ]
    assert sum(one.coverage for one in found) / 12 == pytest.approx(0.8, abs=0.02)
    with pytest.raises(ValueError, match=r"the labels 0, .* which allowed= rules out"):
        classifier.calibrate(within(600, 0.3, per_row))
    with pytest.raises(ValueError, match="use up alpha"):
        classifier.with_alpha(0.02)


def test_a_loader_and_covariates():
    rows = within(900, 0.03, per_row=True)
    values = rows.per_row | {"covariates": rows.logits[:, 0]}
    one, other = (
        ts.SetClassifier(None, ts.CovariateConformal(scores.LAC(), 0.1, log=True)) for _ in range(2)
    )
    one.calibrate([(rows.logits, rows.labels, values)])
    other.calibrate(ts.Outputs(logits=rows.logits, labels=rows.labels, per_row=values))
    assert one.rule.threshold == other.rule.threshold > -math.inf


def test_a_threshold_of_minus_infinity_and_classes_without_rows():
    with pytest.warns(UserWarning, match="needs"):
        few = ts.SetClassifier(None, lac(), allowed=SOME).calibrate(within(5))
    assert torch.equal(few(honest(9, N)).mask, MASK.expand(9, N))
    by_class = ts.SetClassifier(None, lac(0.9, by="class", non_empty=True), allowed=SOME).calibrate(
        within(300)
    )
    mask = by_class(honest(300, N)).mask
    assert mask.any(1).all() and not mask[:, ~MASK].any()
    with pytest.warns(UserWarning, match="the classes 6 have fewer"):
        ts.SetClassifier(None, lac(by="class"), allowed=[*SOME, 6]).calibrate(within(300))


def test_a_reward_judges_its_own_answer():
    rows = ts.Outputs(logits=torch.zeros(2, N), labels=[1, 0])
    losses = {rewards.TopK(5): 0.5, rewards.Reject(0.6): 0.7}  # The second row's class is not allowed.
    for rule, loss in losses.items():
        assert ts.SetClassifier(None, rule, allowed=SOME).evaluate(rows).mean_loss == pytest.approx(loss)
    hedging = rewards.CostMatrix([[0, 9, 1], [8, 0, 1], [9, 9, 0]])
    assert ts.SetClassifier(None, hedging, allowed=[0, 1])(torch.zeros(1, 3)).sets() == [[0]]


def test_probabilities_with_no_mass_on_what_is_allowed():
    probs = ts.SetClassifier(None, rewards.TopK(1), outputs="probs", allowed=[1, 2])(
        [[1, 0, 0], [0.5, 0.4, 0.1]]
    ).probs
    assert probs.flatten().tolist() == pytest.approx([0, 0.5, 0.5, 0, 0.8, 0.2])
    masked = ts.SetClassifier(None, rewards.TopK(1), allowed=[1, 2])([[0, -math.inf, -math.inf]])
    assert masked.probs.tolist() == [[0, 0.5, 0.5]]


def test_several_labels():
    rows = tagged(500)
    rare = ts.Outputs(
        logits=rows.logits, labels=rows.labels & ((torch.arange(6) > 0) | (torch.arange(500) < 30)[:, None])
    )
    classifier = ts.SetClassifier(None, multilabel.Conformal(0.2), outputs="multilabel", allowed=range(1, 6))
    assert classifier.calibrate(rare).evaluate(rare).coverage >= 0.8 and not classifier(rare).mask[:, 0].any()
    with pytest.raises(ValueError, match="the labels 0, which"):
        classifier.calibrate(rows)


def test_names_labels_and_masks_agree_and_export():
    rows, names = honest(20, N), list("abcdefg")
    sets = [
        ts.SetClassifier(None, rewards.TopK(4), classes=names, allowed=allowed)
        for allowed in (["f", "B", "c"], {5, 1, 2}, torch.tensor(SOME), MASK.numpy())
    ]
    late = ts.SetClassifier(None, rewards.TopK(4), allowed=list("bcf"))(
        ts.Outputs(logits=rows.logits, classes=names)
    )
    assert all(torch.equal(one(rows).mask, late.mask) for one in sets) and "B; c; f" in sets[0].summary.text
    fresh = ts.SetClassifier(None, rewards.Linear(0), classes=names, allowed=list("bcf"))
    assert torch.export.export(fresh, (rows.logits,)).module()(rows.logits).mask.equal(MASK.expand(20, N))
    assert fresh(rows).mask.equal(MASK.expand(20, N))


def test_a_calibration_is_for_what_it_allowed():
    plain, masked = honest(200, N), within(200, per_row=True)
    with pytest.raises(ValueError, match="calibration rows had no allowed=.*--trust allowed"):
        ts.SetClassifier(None, lac()).calibrate(plain)(masked)
    for free in (
        ts.SetClassifier(None, lac(), trust=["allowed"]),
        ts.SetClassifier(None, ts.AverageSize(ts.scores.LAC(), 2)),
    ):
        assert not (free.calibrate(plain)(masked).mask & ~masked.per_row["allowed"]).any()
    with pytest.raises(ValueError, match="values per row"):
        ts.SetClassifier(None, lac()).calibrate(masked)(plain)
    rule = ts.SetClassifier(None, lac(), allowed=SOME).calibrate(within(200)).rule
    with pytest.raises(ts.NotCalibratedError, match="allowed"):
        ts.SetClassifier(None, rule)(plain)


@pytest.mark.parametrize(
    ("allowed", "row", "message"),
    [
        ([], None, "holds no class"),
        ("bc", None, "must list class names"),
        (["b", 2], None, "must list class names"),
        (["owl"], None, "'owl' fits no class"),
        ([7], None, r"labels are 0\.\.6"),
        ([-1], None, "at least 0"),
        ([0], MASK.expand(2, N), "row 0 allows no class"),
        (None, torch.ones(2, 3), r"allowed must have shape \[2, 7\]"),
    ],
)
def test_refusals(allowed, row, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ts.SetClassifier(None, rewards.TopK(1), classes=list("abcdefg"), allowed=allowed)(
            torch.randn(2, N), allowed=row
        )


def test_zero_priors_by_class_name_the_remedy():
    with pytest.warns(UserWarning, match="allowed="):
        ts.SetClassifier(None, lac(by="class"), priors=MASK, model_priors=[1] * N)


@pytest.mark.parametrize("score", [scores.LAC(), scores.APS()], ids=title)
def test_a_threshold_of_zero_says_which_alpha_would_do(score):
    probs = votes(399, N, 3)
    labels = torch.cat([probs[:60].argmin(1), probs[60:].argmax(1)])
    with pytest.warns(UserWarning, match=r"60 of 399 true classes scored 0.* can serve is 0\.1525;"):
        assert ts.Conformal(score, 0.15).calibrate(probs, labels)(probs).all()
    assert not ts.Conformal(score, 0.1525).calibrate(probs, labels)(probs).all()

"""Each shortcut against the plain way, and the waits for a device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchsets as ts
from samples import draw, every_score, honest, keep_head, telling, votes
from torchsets import heads, multilabel, rewards, scores
from torchsets._core import arithmetic, chunks, ranking
from torchsets._core.checks import AT_ONCE
from torchsets._parts.part import title
from torchsets.rewards import _flat
from torchsets.scores._score import at_least, scores_at

N = 150
TAXONOMY = ts.Taxonomy.from_blocks(torch.arange(N) % 7)
FLAT = [
    rewards.FBeta(1),
    rewards.FBeta(12),
    rewards.FBeta(float("inf")),
    rewards.TopK(1),
    rewards.TopK(8),
    rewards.TopK(9),
    rewards.TopK(N),
    rewards.Utility(1.6, 0.6),
    rewards.Discounted(0.2),
    rewards.Mass(0.9),
    rewards.Mass(1),
    rewards.Additive(lambda m: 0.004 * m),
    rewards.Additive(lambda m: 2 * m),
    rewards.Additive(lambda m: torch.where(m < 40, torch.inf, 0.01 * m)),
    rewards.Additive(lambda m: (m * 37 % 11) / 20, torch.arange(N) % 3),
    rewards.Multiplicative(lambda m: (m * 37 % 11) / m, torch.arange(N) % 4),
    rewards.Multiplicative(lambda m: (m == 1) + 0.5 * (m == N)),
]
RANKED = [scores.APS(), scores.RAPS(0.01, 2), scores.RAPS(0.3, 0), scores.SAPS(0.02)]
RANKED += [
    scores.APS(randomized=True),
    scores.RAPS(0.01, 2, randomized=True),
    scores.SAPS(0.02, randomized=True),
]


def awkward(dtype):
    """Peaked, flat, tied, uniform and certain rows, and rows whose sum is a little off."""
    smooth = [(spread * torch.randn(40, N, dtype=dtype)).softmax(1) for spread in (0.1, 1, 3, 30)]
    coarse = (2 * torch.randn(40, N, dtype=dtype)).round().softmax(1)
    special = [torch.full((1, N), 1 / N, dtype=dtype), torch.eye(N, dtype=dtype)[:3], 1.02 * smooth[1]]
    return torch.cat([*smooth, coarse, votes(40, N, 2, dtype), votes(40, N, 200, dtype), *special])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rule", FLAT, ids=title)
def test_sorted_values_and_prefixes_give_the_plain_sets(rule, dtype, monkeypatch):
    probs = awkward(dtype)
    with monkeypatch.context() as patch:
        patch.setattr(ranking, "on_host", lambda x: False)
        plain = rule(probs)
    assert torch.equal(rule(probs), plain)
    monkeypatch.setattr(_flat, "_MANY_CLASSES", N)
    assert torch.equal(rule(probs), plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("score", RANKED, ids=title)
def test_ranked_scores_give_the_plain_bits(score, dtype):
    probs = awkward(dtype)
    plain = score(probs)
    for labels in (draw(probs), torch.randint(N, (len(probs),))):
        true = plain.gather(1, labels[:, None])[:, 0]
        assert torch.equal(scores_at(score, probs, labels), true)
        for threshold in [*true[::9], *true.new_tensor([-torch.inf, 0, 1, 2])]:
            assert torch.equal(at_least(score, probs, threshold, AT_ONCE), plain >= threshold)
        for rows in [slice(0), slice(-60, None), *(slice(at, at + 1) for at in range(0, len(probs), 7))]:
            own = true[rows, None]  # A threshold that equals a score shows a change in its last bit.
            assert torch.equal(at_least(score, probs[rows], own, AT_ONCE), plain[rows] >= own)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("by", [None, "class", TAXONOMY, "group"], ids=["all", "class", "block", "group"])
@pytest.mark.parametrize("score", [scores.LAC(), *RANKED[::2], RANKED[5]], ids=title)
@pytest.mark.filterwarnings("ignore:.*rows")
def test_groups_and_non_empty_give_the_sets_of_a_device(score, by, dtype, monkeypatch):
    probs = awkward(dtype)
    labels, more = draw(probs), {"group": torch.arange(len(probs)) % 3} if by == "group" else {}

    def sets():
        rules = (ts.Conformal(score, alpha, by=by, non_empty=True) for alpha in (0.2, 0.9))
        return torch.stack([rule.calibrate(probs, labels, **more)(probs, **more) for rule in rules])

    fast = sets()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(fast, sets()) and fast.any(2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_sums_and_sorts_give_the_bits_of_a_device(rows, dtype, monkeypatch):
    probs = awkward(dtype)[torch.randint(324, (rows,))]
    probs, mask = torch.where(probs == 0, -0.0 * torch.randn(N).sign(), probs), torch.rand(rows, N) < 0.3

    def results():
        sums = arithmetic.row_sum(probs), arithmetic.sum_outside(probs, mask)
        sums += (arithmetic.running_sum(probs),)
        return *sums, arithmetic.top_class(probs), *ranking.sort_descending(probs), probs.clone()

    fast = results()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert all(map(torch.equal, fast, results()))


def test_a_subclass_keeps_its_own_scores():
    class Reversed(scores.APS):
        def forward(self, probs):
            return -super().forward(probs)

    probs = awkward(torch.float32)
    rule = ts.Conformal(Reversed(), 0.3).calibrate(probs, draw(probs))
    assert rule.threshold < 0 and torch.equal(rule(probs), rule.score(probs) >= rule.threshold)


@pytest.mark.parametrize("rule", [rewards.Linear(0.1), ts.Conformal(scores.APS(), 0.1)], ids=title)
def test_chunks_change_nothing(rule, monkeypatch):
    rows = telling(900)
    trainer = ts.SeleTrainer(epochs=3, progress=False)
    classifier = ts.SetClassifier(None, rule, head=heads.Residual(), temperature=2, trainer=trainer).fit(rows)
    keep_head(classifier)
    whole = classifier(rows)
    monkeypatch.setattr(chunks, "CACHE_ENTRIES", 100)
    monkeypatch.setattr(chunks, "_BUDGET", 50000)
    parts = classifier(rows)
    assert all(
        torch.equal(getattr(whole, key), getattr(parts, key)) for key in ("mask", "probs", "uncertainty")
    )
    rows.logits[777] = torch.nan
    with pytest.raises(ValueError, match="row 777 "):
        classifier(rows.logits)


def test_a_table_that_changes_is_copied_again():
    rows = honest(300)
    classifier = ts.SetClassifier(
        None, ts.Conformal(scores.LAC(), 0.1), selector=ts.Selector(accept_rate=0.5)
    )
    with torch.inference_mode():
        classifier.calibrate(rows)(rows)
    classifier.calibrate(rows)(rows)
    classifier.rule.threshold.mul_(2)
    with pytest.raises(ts.NotCalibratedError, match="out of date"):
        classifier(rows)


class Waits(TorchDispatchMode):
    """Counts what would make a GPU wait, on the meta device. Any other way to read a value fails there."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.count += 1
            return False
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.count += any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim > 0 for x in args)
        return result


def flat_classifiers():
    rules = [
        *FLAT[::3],
        rewards.Linear(0.1),
        rewards.Proportional(0.1),
        rewards.Relative(0.5),
        rewards.Reject(0.5),
        rewards.IndifferenceZone(0.5),
        rewards.CostMatrix(1 - torch.eye(N)),
        FLAT[14],
        rewards.Composite(TAXONOMY, 0.02, 0.1),
        rewards.Hierarchical(TAXONOMY, 0.7, 0.3),
        ts.AverageSize(scores.APS(), 3),
        ts.Conformal(scores.LAC(), 0.1, by=TAXONOMY, non_empty=True),
        ts.WeightedConformal(scores.LAC(), 0.1, class_weights=torch.ones(N)),
        *(ts.Conformal(score, 0.1) for score in every_score(TAXONOMY)),
    ]
    more = {"temperature": 2, "priors": range(1, N + 1), "model_priors": [1] * N}
    return [
        *(ts.SetClassifier(None, rule, selector=ts.Selector(accept_rate=0.5)) for rule in rules),
        ts.SetClassifier(None, rewards.TopK(1), head=heads.Margin(), **more),
        ts.SetClassifier(None, multilabel.Hamming(), outputs="multilabel"),
    ]


def calibrated(classifier):
    return classifier if classifier.selector is None else classifier.calibrate(honest(1500, N))


@pytest.mark.parametrize("classifier", flat_classifiers(), ids=lambda c: title(c.rule))
def test_a_batch_waits_once_and_never_without_checks(classifier):
    logits = torch.empty(100_000, N, device="meta")
    with Waits():
        calibrated(classifier)(logits)  # The first call copies the tables.
    for check_values in (False, True):
        classifier.check_values = check_values
        with Waits() as waits:
            assert classifier(logits).mask.shape == logits.shape
        assert waits.count == check_values


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("classifier", flat_classifiers(), ids=lambda c: title(c.rule))
def test_cuda_itself_sees_no_wait(classifier):
    logits = torch.randn(64, N, device="cuda")
    calibrated(classifier).cuda().check_values = False
    classifier(logits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert classifier(logits).mask.is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("deferred", [False, True])
def test_checks_name_the_row_and_can_be_turned_off(deferred, device, monkeypatch):
    if deferred:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    logits = torch.randn(9, N, device=device)
    logits[4, 2] = torch.nan
    with pytest.raises(ValueError, match="row 4 holds NaN"):
        ts.SetClassifier(None, rewards.FBeta(1))(logits)
    with pytest.raises(ValueError, match="look like probabilities"):
        ts.SetClassifier(None, rewards.FBeta(1))(logits[:4].softmax(1))
    careless = ts.SetClassifier(None, rewards.FBeta(1), check_values=False)
    assert careless(logits).accepted.tolist() == [row != 4 for row in range(9)]
    with pytest.raises(ValueError, match="row 4 holds NaN"):
        careless.evaluate([(logits, torch.zeros(9, dtype=torch.long))])


def test_nan_that_arises_after_the_check_of_the_input_is_refused():
    rows = honest(5)
    rows.logits[3, 0] = 3e38
    with pytest.raises(ValueError, match="row 3 .*NaN"):
        ts.SetClassifier(None, rewards.FBeta(1), temperature=0.01)(rows)
    rows.logits[3, 0] = torch.nan
    with pytest.raises(ValueError, match="row 3 .*NaN"):
        ts.SetClassifier(None, rewards.Linear(0.1))(rows)

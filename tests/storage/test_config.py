import inspect
import json
import random
from dataclasses import dataclass, field
from typing import Literal

import pytest
import torch

import torchsets as ts
from torchsets import config, heads, multilabel, rewards, scores

TAXONOMY = ts.Taxonomy.from_paths(["x/a", "y/b", ("x", "c/d")])
TEXT = '# é\nname = "a"\n\n[rule]\ntype = "rewards.TopK"\nk = 2\n'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.toml").write_text(TEXT, encoding="utf-8")
    return tmp_path / "a.toml"


@pytest.mark.parametrize(
    "text", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", " \n ") + "\n"]
)
def test_files_as_users_save_them(path, text):
    path.write_bytes(text.encode())
    assert config.read(path) == {"name": "a", "rule": {"type": "rewards.TopK", "k": 2}}


@pytest.mark.parametrize("content", [b"a = ", TEXT.encode("utf-16")])
def test_bad_files(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="a.toml is not (valid TOML|UTF-8 text)"):
        config.read(path)


def test_overrides(path):
    table = config.read(path, ["rule.k=3", "name=my runs/a=b", "new.list=[1, 0.5]", "on = true", "n='7'"])
    assert table["rule"]["k"] == 3
    assert [table[key] for key in ("name", "new", "on", "n")] == [
        "my runs/a=b",
        {"list": [1, 0.5]},
        True,
        "7",
    ]
    for override, message in [("name", "key=value"), ("name.first=1", "name is not a table")]:
        with pytest.raises(ValueError, match=message):
            config.read(path, [override])


@pytest.mark.parametrize(
    "part",
    [
        rewards.Additive([0, 0.1, 0.5, torch.inf], weights=[1, 2, 0.5]),
        rewards.Multiplicative([0, 1, 0.6, 0.5]),
        rewards.Linear(0.2),
        rewards.Proportional(0.2),
        rewards.TopK(2),
        rewards.FBeta(2),
        rewards.Reject(0.5),
        rewards.Composite(TAXONOMY, 0.1, 0.3),
        rewards.Hierarchical(ts.Taxonomy.from_blocks([4, 1, 4]), 0.7, 0.3),
        rewards.Utility(1.6, 0.6),
        rewards.Relative(0.5),
        rewards.Mass(0.8),
        rewards.IndifferenceZone(2),
        rewards.CostMatrix([[0, 1, 2], [5, 0, 1], [1, 1, 0]]),
        rewards.Discounted(0.5),
        rewards.Discounted(0.5, TAXONOMY, 0.2, max_size=2),
        rewards.BlockAdditive(TAXONOMY, torch.arange(32).view(2, 4, 4) % 5 / 8),
        rewards.BlockMultiplicative(TAXONOMY, torch.arange(32).view(2, 4, 4) % 5, max_size=2),
        rewards.BlockErrors(TAXONOMY, torch.arange(128).view(2, 4, 4, 4) % 5),
        rewards.Node(TAXONOMY, [0, 1, 0.7, 0.5]),
        rewards.TreeDiscounted(TAXONOMY, 0.8, 0.9),
        rewards.TreeConstrained(TAXONOMY, 2, 1),
        multilabel.FMeasure(),
        multilabel.Additive([0, 0.2, 0.4, 0.6]),
        scores.LAC(),
        scores.Composite(ts.Taxonomy.from_paths(["x/u/a", "x/v/b", "x/u/c"]).cut(2), 0.5),
    ],
    ids=lambda part: type(part).__name__,
)
def test_a_description_builds_the_same_part(part):
    again, probs = config.build(json.loads(json.dumps(config.describe(part)))), torch.randn(50, 3).softmax(1)
    assert type(again) is type(part) and torch.equal(again(probs), part(probs))


def test_nested_parts_and_defaults():
    description = {
        "type": "SetClassifier",
        "rule": {"type": "Conformal", "alpha": 0.2, "score": {"type": "scores.Composite", "ratio": 0.5}},
        "selector": {"type": "Selector", "risk": 0.1},
        "head": {"type": "heads.Residual", "hidden": 8},
        "trainer": {"type": "SeleTrainer", "epochs": 3},
    }
    built = config.build(description, model=None, taxonomy=TAXONOMY)
    assert isinstance(built.head, heads.Residual) and built.classes == ("a", "b", "c/d")
    assert (built.rule.alpha, built.selector.risk, built.head.hidden, built.trainer.epochs) == (
        0.2,
        0.1,
        8,
        3,
    )


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"type": "Selector", "rsik": 0.1}, "unknown key 'rsik'; the keys are cost, risk, accept_rate"),
        ({"type": "TopK"}, "unknown type 'TopK'; .* rewards.TopK"),
        ({"type": "rewards.TopK"}, "'k' is missing"),
        (
            {"type": "Conformal", "alpha": 0.1, "score": {"type": "scores.LAC", "k": 1}},
            "config.score: unknown key",
        ),
        ({"type": "rewards.TopK", "k": "1"}, "config: k must be an integer"),
        (config.describe(rewards.Additive(abs)), "config.g: unknown type 'own function'"),
    ],
)
def test_bad_descriptions(description, message):
    with pytest.raises(ValueError, match=message):
        config.build(description)


@dataclass
class Inner:
    rate: float = 0.1
    mode: Literal["a", "b"] = "a"


@dataclass
class Outer:
    name: str
    inner: Inner = field(default_factory=Inner)
    sizes: list[int] | None = None


def test_settings():
    assert config.settings(Outer, {"name": "n", "inner": {"rate": 1}, "sizes": [1]}) == Outer(
        "n", Inner(1), [1]
    )
    for table, message in [
        ({"inner": {"rat": 1}}, "config.inner: unknown key 'rat'; the keys are rate, mode"),
        ({"inner": {"rate": "high"}}, "config.inner.rate must be float, got 'high'"),
        ({"inner": {"mode": "c"}}, "'a', 'b'"),
        ({"inner": 1}, "config.inner must be Inner"),
        ({"sizes": [True]}, "config.sizes must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            config.settings(Outer, {"name": "n", **table})


def random_value(pick):
    text = "".join(pick.choices('a =.#"é猫[', k=pick.randint(0, 5)))
    return pick.choice([pick.randint(-9, 9), pick.random(), True, text, [pick.randint(0, 9), 2]])


def test_any_config_reads_back_however_it_was_saved_or_overridden(path):
    pick = random.Random(0)
    for _ in range(200):
        tables = {
            name: {key: random_value(pick) for key in pick.sample("abcd", 2)}
            for name in pick.sample("xyz", 2)
        }
        pad, end = pick.choice(["", " ", "\t"]), pick.choice(["\n", "\r\n"])
        lines, overrides = [], []
        for name, table in tables.items():
            lines.append(f"{pad}[{name}]{pad}")
            for key, value in table.items():
                lines.append(f"{pad}{key}{pad}={pad}{json.dumps(value, ensure_ascii=False)}{pad}")
                overrides.append(f"{name}.{lines[-1]}")
        path.write_bytes((pick.choice(["", "\ufeff"]) + end.join(lines) + end * pick.randint(0, 3)).encode())
        assert config.read(path) == tables
        path.write_text("")
        assert config.read(path, overrides) == tables


def test_any_value_for_any_key_builds_or_is_refused_by_place():
    pick, outcomes = random.Random(0), set()
    for kind, factory in config._TYPES.items():
        keys = list(inspect.signature(factory).parameters)
        for _ in range(30):
            table = {key: random_value(pick) for key in keys if pick.random() < 0.6}
            try:
                outcomes.add(config.build({"type": kind, **table}, "here") is not None)
            except ValueError as error:
                outcomes.add("refused" if str(error).startswith("here") else False)
    assert outcomes == {True, "refused"}


def test_endless_nesting_is_refused(path):
    for text in ("a = " + "[" * 5000, "a = " + "{type = 'Conformal', score = " * 60 + "1" + "}" * 60):
        path.write_text(text)
        with pytest.raises(ValueError, match="nested too deeply"):
            config.build(config.read(path)["a"])

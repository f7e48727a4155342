"""Class files as they are published."""

import json

import pytest
import torch

from torchsets import Taxonomy, rewards

NAMES = ["tench", "Dowitcher long/short billed", *"abcdefghi"]
FLAT = [(name,) for name in NAMES]
TREE = [
    ("felidae", "lynx", "bobcat"),
    ("felidae", "felis", "cat"),
    ("canidae", "vulpes", "fox"),
    ("felidae", "felis", "sand cat"),
]


def table(header, row, rows=TREE):
    return "\n".join([*filter(None, [header]), *(row.format(*path, at=at) for at, path in enumerate(rows))])


BACKWARDS = dict(reversed(list(enumerate(NAMES))))
FILES = {
    "ids and names": (json.dumps({k: [f"n0{k}", name] for k, name in BACKWARDS.items()}), FLAT),
    "a map": (json.dumps(BACKWARDS, indent=2), FLAT),
    "a list": (json.dumps(NAMES), FLAT),
    "a config": (json.dumps({"architectures": ["X"], "id2label": BACKWARDS, "label2id": {}}), FLAT),
    "names to labels": (json.dumps({name: k for k, name in BACKWARDS.items()}), FLAT),
    "a Python dict": (repr(BACKWARDS), FLAT),
    "numbered lines": (table("", "{at}\t{0}", FLAT), FLAT),
    "numbered rows": (table("class_id,class_name", "{at},{0}", FLAT), FLAT),
    "a list of paths": (json.dumps(["/".join(path) for path in TREE]), TREE),
    "a list of lists": (json.dumps(TREE), TREE),
    "objects": (
        json.dumps(
            {
                "categories": [
                    {"name": c, "id": at, "genus": b, "family": a} for at, (a, b, c) in enumerate(TREE)
                ][::-1]
            }
        ),
        TREE,
    ),
    "nested": (
        json.dumps({"bird": {"owl": ["barn", "snowy"]}, "fish": ["cod"]}),
        [("bird", "owl", "barn"), ("bird", "owl", "snowy"), ("fish", "cod")],
    ),
    "ranks": (table("id,family,genus,species", "{at},{0},{1},{2}"), TREE),
    "ranks upwards": (table("Species; Genus; Family; Count", "{2}; {1}; {0}; 12"), TREE),
    "a title and an index": (
        "Our taxa\n\n" + table(",family,genus,species", '{at},"{0}",{1},{2}') + "\n,,,",
        TREE,
    ),
    "other headings": (table("name\tgroup\tsubgroup", "{2}\t{0}\t{1}"), TREE),
    "semicolons": (table("", "{0};{1};{2}"), TREE),
    "commas": (table("", "{0},{1},{2}"), TREE),
    "keys and gaps": (table("", "ab-{at}f;{0};;{1};{2}"), TREE),
    "synonyms": (
        "tench, Tinca tinca\ngoldfish, Carassius auratus\nhen",
        [("tench, Tinca tinca",), ("goldfish, Carassius auratus",), ("hen",)],
    ),
    "brackets": ("[unknown]\nowl", [("[unknown]",), ("owl",)]),
    "paths with commas": (
        "fish/tench,Tinca\nfish/cod,Gadus",
        [("fish", "tench,Tinca"), ("fish", "cod,Gadus")],
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "classes").write_bytes(text.encode())
        return Taxonomy.from_file(tmp_path / "classes", **options).paths

    return read


@pytest.mark.parametrize("kind", FILES)
def test_each_kind(kind, read):
    text, paths = FILES[kind]
    assert read(text) == read("\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n") == paths


def test_a_doubtful_reading_names_the_option(read):
    spaced, flat = table("", "{0}, {1}, {2}"), "\n".join(NAMES)
    with pytest.warns(UserWarning, match="read as one name.*--separator"):
        assert len(read(spaced)[0]) == 1
    assert read(spaced, separator=",") == TREE
    with pytest.warns(UserWarning, match=r"line 2 is cut at a slash.*\\/"):
        read(flat)
    assert read(flat, separator="") == read(flat.replace("/", r"\/")) == FLAT
    assert read(flat, separator="/")[1] == ("Dowitcher long", "short billed")
    crossed = "name,group,colour\n" + "\n".join(f"x{k},g{k % 2},c{k % 3}" for k in range(6))
    with pytest.raises(ValueError, match="--ranks"):
        read(crossed)
    assert read(crossed, ranks=["group", "name"])[3] == ("g1", "x3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"0": "a", "2": "b"}', "with no gap"),
        ('{"0": "a", "1": "b"', "not valid JSON"),
        ('{"hidden_size": 768, "model_type": "vit"}', "id2label"),
        ('{"a": 0, "b": 0}', "one label"),
        ("[" * 100000, "not valid JSON"),
        ("[]", "got none"),
    ],
    ids=range(6),
)
def test_bad_json(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_class_that_is_also_a_parent(read):
    assert read("family,genus\nfelidae,\nfelidae,lynx") == [("felidae",), ("felidae", "lynx")]
    tree = Taxonomy.from_paths(["bird", "bird/owl", "cod"])
    assert tree.names == ["bird", "owl", "cod"] and tree.blocks.tolist() == [0, 0, 1]
    assert tree.nodes([[1, 0, 0], [1, 1, 0]]) == [["bird, of no finer kind"], ["bird"]]
    assert rewards.Node(tree, lambda m: m**-0.5)([[0.45, 0.45, 0.1]]).tolist() == [[True, True, False]]


def test_mass_at_each_depth():
    tree = Taxonomy.from_paths(["bird/wader/crane", "machine/crane", "bird", "bird/wader/stilt", "cod"])
    probs = torch.tensor([[1, 2, 4, 8, 17]]) / 32
    expected = {
        1: {"bird": 13, "machine": 2, "cod": 17},
        2: {"wader": 9, "crane": 2, "bird, of no finer kind": 4, "cod": 17},
        9: {"wader/crane": 1, "machine/crane": 2, "bird, of no finer kind": 4, "stilt": 8, "cod": 17},
    }
    for depth, masses in expected.items():
        names, found = tree.mass(probs, depth)
        assert names == list(masses) and (32 * found).tolist() == [list(masses.values())]
    names, found = Taxonomy.from_blocks([7, 2, 7, 2, 2]).mass(probs, 1)
    assert names == ["7", "2"] and (32 * found).tolist() == [[5, 27]]

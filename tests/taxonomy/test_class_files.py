"""Class files as they are published."""

import json
import random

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
    "tabs": (table("", "{0}\t{1}\t{2}"), TREE),
    "synsets": (table("", "n0144076{at}\t{2}, or so"), [(f"{path[2]}, or so",) for path in TREE]),
    "synsets and a space": ("n01 tench, Tinca\nn02 hen, a", [("n01 tench, Tinca",), ("n02 hen, a",)]),
    "COCO, whose ids have gaps": (
        json.dumps(
            {
                "images": [{"id": 1}],
                "categories": [
                    {"supercategory": a, "id": 2 * at + 1, "name": c} for at, (a, _, c) in enumerate(TREE)
                ],
            }
        ),
        [(a, c) for a, _, c in TREE],
    ),
    "iNaturalist": (
        json.dumps(
            [
                {"id": at, "name": c, "common_name": c.upper(), "supercategory": "Mammals"}
                | {"family": a, "genus": b, "specific_epithet": "ab"[at % 2], "image_dir_name": f"0{at}_{c}"}
                for at, (a, b, c) in enumerate(TREE)
            ]
        ),
        TREE,
    ),
    "numbered levels": (table("Level 2,Level 1,ClassName", "{1},{0},{2}"), TREE),
    "coarse and fine": (table("fine_label,coarse_label,n", "{2},{0},7"), [(a, c) for a, _, c in TREE]),
    "Markdown": (table("| family | genus | name |\n|---|---|---|", "| {0} | {1} | {2} |"), TREE),
    "an accent in two encodings": ("\xe9/a\ne\u0301/b", [("\xe9", "a"), ("\xe9", "b")]),
    "a tree with lone classes": ("a/x\na/y\nb/z\nc", [("a", "x"), ("a", "y"), ("b", "z"), ("c",)]),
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
    def read(text, suffix="", **options):
        (path := tmp_path / f"classes{suffix}").write_bytes(text.encode())
        return Taxonomy.from_file(path, **options).paths

    return read


@pytest.mark.parametrize("kind", FILES)
def test_each_kind(kind, read):
    text, paths = FILES[kind]
    assert read(text) == read("\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n") == paths


ODD = [
    "1,2-diol",
    "AC/DC",
    "n/a",
    "tench, Tinca tinca",
    "3,4-xylenol",
    "10",
    "2024",
    "a|b",
    "#1",
    "a;b",
    "NA",
]


def test_no_name_loses_text(read):
    pick, outcomes = random.Random(0), set()
    for _ in range(150):
        names = pick.sample(ODD, pick.randint(3, 6))
        whole, lines = [(name,) for name in names], "\n".join(names)
        assert read(lines, separator="") == read(json.dumps(names), ".json") == whole
        assert read(table("id,name", '{at},"{0}"', whole), ".csv") == whole
        for suffix in (".txt", ".csv"):
            try:
                outcomes.add(read(lines, suffix) == whole)
            except ValueError as error:
                outcomes.add("refused" if 'separator=""' in str(error) else str(error))
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("text", ["1,2-diol\n1,3-diene\n2,4-dione", "1,2-diol\n2,3-diene\n3,4-xylenol"])
def test_compounds(text, read):
    assert read(text, ".txt") == [(name,) for name in text.split()]
    with pytest.raises(ValueError, match='separator=""'):
        read(text, ".csv")


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ("label\nowl\n10", [("owl",), ("10",)]),
        ("class_name\n10\n2024", [("10",), ("2024",)]),
        ('name\n1,2-diol\n"a, b"\nowl\ncod', [("1,2-diol",), ("a, b",), ("owl",), ("cod",)]),
        ("1,cod\n0,owl", [("owl",), ("cod",)]),
        ("id,animal\n2,cod\n1,owl", [("owl",), ("cod",)]),
        (",label,name\n0,1,cod\n1,0,owl", [("owl",), ("cod",)]),
        ("class,pen\nclass,desk", [("class", "pen"), ("class", "desk")]),
        (table("", "{0};{1};{2}"), TREE),
    ],
)
def test_the_suffix_says_that_it_is_a_table(text, paths, read):
    assert read(text, ".CSV") == paths


def test_a_no_break_space_is_a_space_unless_the_reading_is_given(read):
    assert (
        read("sea\xa0otter\nowl") == read(json.dumps(["sea\xa0otter", "owl"])) == [("sea otter",), ("owl",)]
    )
    assert read("sea\xa0otter\nowl", separator="")[0] == ("sea\xa0otter",)


CROSSED = "name,group,colour\n" + "\n".join(f"x{k},g{k % 2},c{k % 3}" for k in range(6))


@pytest.mark.parametrize(
    ("text", "suffix", "message", "options", "first"),
    [
        (table("", "{0};{1};{2}"), "", 'separator=";"', {"separator": ";"}, TREE[0]),
        (table("", "{0},{1},{2}"), "", 'separator=","', {"separator": ","}, TREE[0]),
        (table("", "{at}, {2}"), "", 'separator=","', {"separator": ","}, ("bobcat",)),
        ("a|b\na|c", "", 'separator=""', {"separator": ""}, ("a|b",)),
        ("AC/DC\nn/a\nQueen", "", "slash in line 1", {"separator": ""}, ("AC/DC",)),
        ("bird/owl\ncod\neel", "", 'separator="/"', {"separator": "/"}, ("bird", "owl")),
        ("label\nowl", "", "heading", {"ranks": ["label"]}, ("owl",)),
        ("label\nowl", "", "heading", {"separator": ""}, ("label",)),
        ("Our birds:\nowl", "", "heading", {"separator": ""}, ("Our birds:",)),
        ("```\nowl\n```", "", "code fence", {"separator": ""}, ("```",)),
        ("# From the lab\nname\nowl", ".csv", "comment", {"ranks": ["name"]}, ("owl",)),
        (table("", "x{at};{0};;{1};{2}"), ".csv", "numbers from 1", {"ranks": [2, 3, 4, 5]}, TREE[0]),
        (table("", "{2}\t{1}\t{0}"), "", "numbers from 1", {"ranks": ["3", "2", "1"]}, TREE[0]),
        (table("Gruppe,Art", "{0},{2}"), ".csv", "no known header", {"ranks": ["art"]}, ("bobcat",)),
        (CROSSED, "", "'colour'.*--ranks", {"ranks": ["group", "name"]}, ("g0", "x0")),
        (table("class,family", "{2},{0}"), "", "'family'", {"ranks": ["class"]}, ("bobcat",)),
        ("id,en_name,de_name\n0,owl,Eule", "", "'de_name'", {"ranks": ["de_name"]}, ("Eule",)),
        ("id,name\n7,owl\n3,cod", "", "'id' does not number", {"ranks": ["name"]}, ("owl",)),
        ("group,name\nbird,\nbird,owl", "", "row 1 has no", {"ranks": ["group", "name"]}, ("bird",)),
        ("Bird/owl\nbird/crow", "", "spell them alike", {"separator": "/"}, ("Bird", "owl")),
    ],
    ids=range(20),
)
def test_a_file_with_two_readings_needs_an_option(text, suffix, message, options, first, read):
    with pytest.raises(ValueError, match=message):
        read(text, suffix)
    assert read(text, suffix, **options)[0] == first


def test_the_separator_settles_the_slashes_of_json(read):
    assert read('["AC/DC", "n/a"]', ".json", separator="") == [("AC/DC",), ("n/a",)]
    assert read('["bird/owl", "cod"]', ".json", separator="/") == [("bird", "owl"), ("cod",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"0": "a", "2": "b"}', "with no gap"),
        ('{"0": "a", "1": "b"', "not valid JSON"),
        ('{"hidden_size": 768, "model_type": "vit"}', "id2label"),
        ('{"a": 0, "b": 0}', "one label"),
        ("[" * 100000, "not valid JSON"),
        ("[]", "got none"),
        ("['owl' 'cod']", "not valid JSON"),
        ('{"bird": ["owl"], "bird": ["crow"]}', "occurs twice"),
        ('{"labels": ["tag"], "pens": ["biro"]}', "one group among others"),
        ('{"0": ["tench", "Tinca"], "1": ["hen", "Gallus"]}', "ranks="),
        ("id,name\n0,tench, Tinca tinca\n1,hen", "more cells"),
        ('id,name\n0,"big" cat\n1,hen', "line 2 is no row"),
        ("id,index,name\n0,1,owl\n1,0,hen", "another order"),
        ("id,name\n0,owl\n1,hen\nTotal,2", "does not number"),
    ],
    ids=range(14),
)
def test_bad_files(text, message, read):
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

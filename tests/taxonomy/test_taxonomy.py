import os
import random

import pytest
import torch

from torchsets import SetClassifier, Taxonomy, rewards

CLEAN = "fish/trout\nsea mammals/otter\nfish/ray\n"


def write(tmp_path, content):
    path = tmp_path / "classes.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN + "\n \n",
        CLEAN.strip(),
        CLEAN.replace("/", " / ").replace("\n", "\t\n "),
    ],
)
def test_files_as_users_save_them(tmp_path, text):
    taxonomy = Taxonomy.from_file(write(tmp_path, text))
    assert taxonomy.paths == [("fish", "trout"), ("sea mammals", "otter"), ("fish", "ray")]
    assert taxonomy.blocks.tolist() == [0, 1, 0]


def test_names_are_kept_as_typed(tmp_path):
    text = "a/crème  brûlée\na/猫\nb/crane\na/crane\nb/<b>\nb/=1+1\nb/T-shirt\\/top"
    names = ["crème  brûlée", "猫", "crane", "crane", "<b>", "=1+1", "T-shirt/top"]
    assert Taxonomy.from_file(write(tmp_path, text)).names == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "got none"),
        ("a/b\n\na/c", "line 2 is blank"),
        ("a/b\na//c", "line 2 .* empty name"),
        ("a/é".encode("latin-1"), "save it as UTF-8"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_bad_files(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"classes.txt.*{message}"):
        Taxonomy.from_file(write(tmp_path, content))


def test_block_ids_are_kept():
    taxonomy = Taxonomy.from_blocks([5, 2, 5])
    assert taxonomy.blocks.tolist() == [5, 2, 5]
    assert taxonomy.reorder(["1", "0", "2"]).blocks.tolist() == [2, 5, 5]


def test_cut():
    tree = Taxonomy.from_paths(["a/x/1", "b/x/2", "a/3", "a/x/y/4", "5", "a/z/6", "a/3"])
    assert tree.cut(1).blocks.tolist() == [0, 1, 0, 0, 2, 0, 0]
    assert tree.cut(2).blocks.tolist() == [0, 1, 2, 0, 3, 4, 5]
    assert tree.cut(9).blocks.tolist() == list(range(7))
    assert tree.cut(2).names == tree.names and tree.cut(2).depth == 2
    with pytest.raises(ValueError, match=r"has 4; use \.cut"):
        _ = tree.blocks
    with pytest.raises(ValueError, match="has 1; write each as block/class"):
        _ = Taxonomy.from_paths(["a", "b"]).blocks


def test_reorder():
    taxonomy = Taxonomy.from_paths(["bird/crane", "tool/crane", "tool/saw"])
    other = taxonomy.reorder(["saw", "bird/crane", "tool/crane"])
    assert (other.names, other.blocks.tolist()) == (["saw", "crane", "crane"], [0, 1, 0])
    for names, message in [
        (["saw", "crane", "crane"], "give the whole path"),
        (["saw", "saw", "bird/crane"], "'saw' 2 times"),
        (["saw", "owl", "bird/crane"], "'owl', which is not in"),
        (["saw"], "got 1 classes, but the taxonomy has 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            taxonomy.reorder(names)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Taxonomy.from_paths("a/b"),
        lambda: Taxonomy.from_paths([1, 2]),
        lambda: Taxonomy.from_blocks([0, -1]),
        lambda: Taxonomy.from_blocks([0.5, 1]),
        lambda: Taxonomy.from_blocks([]),
        lambda: Taxonomy(["a/b"]),
        lambda: Taxonomy.from_blocks([0, 1]).cut(0),
    ],
)
def test_refusals(call):
    with pytest.raises((ValueError, TypeError)):
        call()


ANIMALS = Taxonomy.from_paths(
    [
        "water/fish/trout",
        "water/mammal/otter",
        "water/fish/ray",
        "land/cat",
        "water/mammal/seal",
        "air/bird/owl",
    ]
)


@pytest.mark.parametrize(
    ("members", "names"),
    [
        ([], []),
        ([0, 1, 2], ["fish", "otter"]),
        ([0, 1, 2, 4], ["water"]),
        ([0, 3, 5], ["cat", "owl", "trout"]),
        (range(6), ["anything"]),
    ],
)
def test_a_set_by_its_fewest_nodes(members, names, device):
    mask = torch.tensor([[label in members for label in range(6)]], device=device)
    assert sorted(ANIMALS.nodes(mask)[0]) == names


def test_nodes_come_in_order_of_mass_or_size():
    probs = [[0.2, 0.5, 0.2, 0.1, 0, 0], [0.25, 0.3, 0.25, 0.1, 0.1, 0]]
    prediction = SetClassifier(None, rewards.TopK(3), outputs="probs", classes=ANIMALS.names)(probs)
    assert prediction.nodes(ANIMALS) == [["otter", "fish"], ["fish", "otter"]]
    assert ANIMALS.nodes(prediction.mask) == [["fish", "otter"]] * 2
    assert ANIMALS.nodes(prediction.mask[:0]) == []
    with pytest.raises(ValueError, match="different orders"):
        prediction.nodes(ANIMALS.reorder(ANIMALS.names[::-1]))
    with pytest.raises(ValueError, match="got 2 classes"):
        ANIMALS.nodes([[1, 0]])


def test_nodes_are_named_without_ambiguity():
    cranes = Taxonomy.from_paths(["thing/bird/crane", "thing/bird/owl", "thing/machine/crane"])
    assert cranes.nodes([[1, 0, 0], [0, 0, 1], [1, 1, 1]]) == [
        ["bird/crane"],
        ["machine/crane"],
        ["thing"],
    ]
    assert Taxonomy.from_blocks([1, 0, 1, 0]).nodes([[1, 1, 1, 0]]) == [["block 1", "1"]]
    assert ANIMALS.cut(2).nodes([[1, 1, 1, 1, 1, 0]]) == [["water/fish", "water/mammal", "cat"]]


def test_a_value_for_each_block():
    blocks = ANIMALS.cut(1)
    assert blocks.per_class({"air": 3, "land": 2, "water": 1}).tolist() == [1, 1, 1, 2, 1, 3]
    assert blocks.per_class([1, 2, 3]).tolist() == [1, 1, 1, 2, 1, 3]
    for values, message in [([1, 2], "3 numbers"), ({"air": 3, "land": 2, "sea": 1}, r"\['sea', 'water'\]")]:
        with pytest.raises(ValueError, match=message):
            blocks.per_class(values)


def random_name(pick):
    inner = pick.choices("ab <>$=#,;'\"é猫🐈\t/\u2028\x0c", k=pick.randint(0, 6))
    return pick.choice("xÉ語") + "".join(inner) + pick.choice("yß1")


def test_any_class_file_reads_back_however_it_was_saved(tmp_path):
    pick = random.Random(0)
    for _ in range(200):
        groups = [f"{random_name(pick)}!" for _ in range(3)]
        paths = [
            (*pick.choices(groups, k=pick.randint(0, 4)), random_name(pick))
            for _ in range(pick.randint(1, 9))
        ]
        pad, end = pick.choice(["", " ", "\t "]), pick.choice(["\n", "\r\n", "\r"])
        lines = ["/".join(pad + name.replace("/", "\\/") + pad for name in path) for path in paths]
        text = pick.choice(["", "\ufeff"]) + end.join(lines) + (end + pad) * pick.randint(0, 3)
        (tmp_path / "classes.txt").write_bytes(text.encode())
        assert Taxonomy.from_file(tmp_path / "classes.txt", separator="/").paths == paths


def test_any_bytes_give_a_taxonomy_or_name_the_file(tmp_path):
    pick, path, outcomes = random.Random(0), tmp_path / "classes.txt", set()
    for _ in range(300):
        path.write_bytes(bytes(pick.choices(b"aaabbb//\n\n\r \\\xc3\xa9", k=pick.randint(0, 8))))
        try:
            outcomes.add(all(name and name == name.strip() for name in Taxonomy.from_file(path).names))
        except ValueError as error:
            outcomes.add("refused" if str(path) in str(error) else False)
    assert outcomes == {True, "refused"}


def test_the_limits(tmp_path):
    path = tmp_path / "classes.txt"
    for text, message in [
        ("a\n" * 1_000_001, "limit of 1000000 classes"),
        ("a/" * 10**6, "limit of 256 names"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            Taxonomy.from_file(path)
    os.truncate(path, 2**26 + 1)
    with pytest.raises(ValueError, match="above the limit"):
        Taxonomy.from_file(path)

import pytest

from torchsets import Taxonomy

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
        ("a\na/b", "line 1, 'a', is both a class and a group"),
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

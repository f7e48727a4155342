"""Tables of costs: the matrix and the short form."""

import itertools
import random

import pandas as pd
import pytest
import torch

import torchsets as ts
from torchsets import read_costs

CLASSES = ["cat", "dog", "grey_wolf"]
TREE = ts.Taxonomy.from_paths(["pets/cat", "pets/dog", "wild/grey_wolf"])
COSTS = [[0, 1, 2.5], [1, 0, 2.5], [20, 10, 0]]
MATRIX = "true,cat,dog,grey_wolf\ncat,0,1,2.5\ndog,1,0,2.5\ngrey_wolf,20,10,0\n"
SHORT = "true,answer,cost\ngrey_wolf,*,20\ngrey_wolf,dog,10\npets,wild,2.5\n"


@pytest.fixture
def read(tmp_path):
    def read(text, classes=CLASSES, taxonomy=None):
        (tmp_path / "costs.csv").write_text(text, "utf-8")
        return read_costs(tmp_path / "costs.csv", classes, taxonomy).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        MATRIX,
        MATRIX.replace("true", "Actual \\ Predicted"),
        "\ufeffCosts;;;\r\n;Grey Wolf;cat;dog\r\ndog;2,5;1;0\r\n;;;\r\ngrey wolf;0;20;10\r\nCAT;2,5;0;1\r\n",
        ",0,1,2\n0,0,1,2.5\n1,1,0,2.5\n2,20,10,0\n",
        SHORT,
        SHORT.partition("\n")[2],
        SHORT.replace("true,answer,cost", "wahr,Antwort,Kosten"),
        "Cost,Predicted label,True label,note\n20,*,2,\n10,1,2,why\n2.5,2,pets/*,\n",
    ],
)
def test_each_way_to_write_the_costs_gives_the_same_matrix(read, text):
    assert read(text, taxonomy=TREE) == COSTS


def test_frames_and_the_files_that_they_save(read):
    matrix = pd.DataFrame(COSTS, index=CLASSES, columns=CLASSES).iloc[[2, 0, 1], [1, 2, 0]]
    long = matrix.stack().rename_axis(["true", "answer"]).rename("cost")
    for frame in (matrix, matrix.reset_index(), pd.DataFrame(COSTS), long.to_frame(), long.reset_index()):
        assert read_costs(frame, CLASSES).tolist() == read(frame.to_csv()) == COSTS
    assert read_costs(matrix, CLASSES).dtype == torch.float64
    with pytest.raises(ValueError, match="rows may be the answers"):
        read_costs(matrix.rename_axis(columns="actual"), CLASSES)
    with pytest.raises(ValueError, match="name the classes on both sides"):
        read_costs(matrix.reset_index(drop=True), CLASSES)


@pytest.mark.parametrize(
    ("classes", "text"),
    [
        (["0", "1"], ",0,1\n0,0,1\n1,5,0\n"),
        (["0", "1"], "true,answer,cost\n1,*,5\n"),
        (["1", "2"], "class,2,1\n2,0,5\n1,1,0\n"),
        (["false", "true"], "actual,false,true\nfalse,0,1\ntrue,5,0\n"),
        (["false", "true"], "true,answer,cost\ntrue,false,5\n"),
        (["gain", "loss"], ",gain,loss\ngain,0,1\nloss,5,0\n"),
        (["gain", "loss"], "gain,loss,1\nloss,gain,5\n"),
        (["crane", "crane, bird"], 'true,answer,cost\n"crane, bird",crane,5\n'),
    ],
)
def test_two_classes_have_three_columns_in_both_forms(read, classes, text):
    assert read(text, classes) == [[0, 1], [5, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MATRIX.replace("dog,1,0,2.5\n", ""), "no row for 'dog'"),
        (MATRIX.replace("true,cat,dog", "true,cat,Cat"), "2 columns for 'cat', no column for 'dog'"),
        (MATRIX.replace("\ndog", "\ndgo"), "'dgo' fits no class"),
        *[
            (MATRIX.replace("10", cell), f"answering 'dog' when the truth is 'grey_wolf' is {shown}")
            for cell, shown in [("", "blank"), ("-1", "'-1'"), ("inf", "'inf'"), ("high", "'high'")]
        ],
        (MATRIX.replace("10", '"1,000"'), "could mean 1 or 1000"),
        *[
            (MATRIX.replace("true", corner), "rows may be the answers")
            for corner in ("predicted\\true", "answer", "cost of y_pred", "true → answer ↓")
        ],
        ("0,1,2\n1,0,1\n2,1,0\n", "no column for 'cat'"),
        (SHORT + "cat,fox,3\n", "'fox' fits no class"),
        (SHORT + "cat,,3\n", "lacks a name"),
        (SHORT + "Grey Wolf,dog,10\n", "two lines for answering 'dog'"),
        (SHORT + "*,cat,3\n", "neither is more specific; add a line that starts with 'grey_wolf,cat'"),
        ("cat,dog,high\ndog,cat,2\n", "is 'high'"),
        ("cat,dog,\ndog,cat,2\nwild,*,3\n", "first rows do not have the 3 cells"),
        ("answer,prediction,cost\ncat,dog,2\n", "which column is which"),
    ],
)
def test_a_fault_is_refused_by_name(read, text, message):
    with pytest.raises(ValueError, match=f"costs.csv: .*{message}"):
        read(text, taxonomy=TREE)


def test_groups_follow_the_names_of_the_classes_and_must_be_distinct(read):
    assert read(SHORT, taxonomy=TREE.reorder(CLASSES[::-1])) == COSTS
    blocks = SHORT.replace("pets", "block 0").replace("wild", "block 1")
    assert read(blocks, taxonomy=ts.Taxonomy.from_blocks([0, 0, 1])) == COSTS
    tree = ts.Taxonomy.from_paths(["cat/cat", "cat/dog", "grey_wolf/grey_wolf"])
    assert read(SHORT.replace("pets,wild", "cat/*,grey_wolf"), taxonomy=tree) == COSTS
    with pytest.raises(ValueError, match="'cat' fits 2 groups or classes"):
        read("true,answer,cost\ncat,*,2\n", taxonomy=tree)


def test_the_most_specific_lines_decide_each_cost():
    tree = ts.Taxonomy.from_paths(["As/Bs/a", "As/Bs/b", "As/c", "Cs/d", "Cs/e"])
    members = {"*": set("abcde"), "As": set("abc"), "Bs": set("ab"), "Cs": set("de")} | {
        x: {x} for x in "abcde"
    }
    generator, refused = random.Random(0), 0
    for _ in range(100):
        pairs = generator.sample(list(itertools.product(members, repeat=2)), 8)
        lines = [(truth, answer, generator.randrange(2, 5)) for truth, answer in pairs]
        expected = []
        for i, j in itertools.product("abcde", repeat=2):
            fitting = [x for x in lines if i in members[x[0]] and j in members[x[1]]]
            fitting = [x for x in fitting if i != j or x[:2] == (i, j)]
            beats = [(x, y) for x in fitting for y in fitting if x != y]
            beaten = [y for x, y in beats if all(members[x[k]] <= members[y[k]] for k in (0, 1))]
            expected.append({x[2] for x in fitting if x not in beaten} or {int(i != j)})
        frame = pd.DataFrame(lines, columns=["true", "answer", "cost"])
        if max(map(len, expected)) > 1:
            refused += 1
            with pytest.raises(ValueError, match="neither is more specific"):
                read_costs(frame, tree.names, tree)
        else:
            assert [{x} for x in read_costs(frame, tree.names, tree).flatten().tolist()] == expected
    assert 10 < refused < 90

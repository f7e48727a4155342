"""Photos with a table of labels, and photos inside parquet, against the same photos in class folders."""

import json
import shutil
from pathlib import Path

import duckdb
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import save_file

import datafiles
import torchsets as ts
from cli.test_folders import MODEL
from cli.test_tables import lines
from torchsets.data import _folders, _shards

NAMES = ["tank", "bee", "Tiger"]
SOURCES = ["flat --labels labels.csv", "hub/test-0.parquet hub/test-1.parquet"]


def shard(path, rows, names=NAMES, columns=("label",)):
    """As the `datasets` library writes one."""
    features = {x: {"names": names, "_type": "ClassLabel"} for x in columns} | {"image": {"_type": "Image"}}
    data = [Path("flat", x).read_bytes() for x in rows.file_name]
    labels = ", ".join(f"number AS {x}" for x in columns)
    with duckdb.connect() as connection:
        connection.register("t", rows.assign(data=data).astype(object).astype({"number": int}))
        connection.execute(
            f"COPY (SELECT {{bytes: data, path: file_name}} AS image, {labels}, patient FROM t) TO '{path}' "
            f"(KV_METADATA {{huggingface: '{json.dumps({'info': {'features': features}})}'}})"
        )


@pytest.fixture(autouse=True)
def rows(seeded, in_tmp):
    datafiles.write_folder(Path("photos"), NAMES, 30)
    state = timm.create_model("test_resnet").state_dict()
    state["fc.bias"][[292, 309, 847]] += 9
    save_file(state, "w.safetensors")
    Path("flat").mkdir(), Path("hub").mkdir()
    found = []
    for at, photo in enumerate(sorted(Path("photos").glob("*/*"))):
        shutil.copy(photo, f"flat/{at:03}.png")
        found.append((f"{at:03}.png", photo.parent.name, NAMES.index(photo.parent.name), f"p{at // 2}"))
    rows = pd.DataFrame(found, columns=["file_name", "label", "number", "patient"])
    write("labels.csv", rows)
    shard("hub/test-0.parquet", rows[:17]), shard("hub/test-1.parquet", rows[17:])
    return rows


def write(path, rows):
    rows.drop(columns="number")[::-1].to_csv(path, index=False)


@pytest.fixture(scope="module")
def model():
    return ts.pretrained("timm:test_resnet", size=16, untrained=True)


@pytest.fixture
def check(model):
    def read(*source, **options):
        return [
            torch.cat(x) for x in zip(*ts.image_folder(source, model, batch_size=7, **options), strict=True)
        ]

    expected = read("photos")

    def check(*source, **options):
        assert all(torch.equal(*pair) for pair in zip(read(*source, **options), expected, strict=True))

    return check


def test_tables_name_photos_in_many_ways(check, rows):
    check("flat", labels="labels.csv")
    write("kaggle.csv", rows.assign(file_name=rows.file_name.str[:-4]).rename(columns={"file_name": "id"}))
    check("flat", labels=Path("kaggle.csv"))
    write("own.csv", rows.rename(columns={"file_name": "shot", "label": "animal"}).replace("bee", "ours"))
    check("flat", table="own.csv", id_column="shot", label_column="animal", labels={"ours": "bee"})
    shutil.copytree("flat", "deep/day 1")
    write("deep/metadata.csv", rows.assign(file_name="day 1\\" + rows.file_name))
    check("deep")
    Path("deep/metadata.csv").unlink()
    rows[["file_name", "label"]].to_json("deep/day 1/metadata.jsonl", orient="records", lines=True)
    check("deep")


def test_class_folders_count_beside_metadata_that_says_no_more(check, rows):
    names = [x.relative_to("photos").as_posix() for x in sorted(Path("photos").glob("*/*"))]
    for columns in ({"text": "A caption"}, {"label": rows.number}):
        pd.DataFrame({"file_name": names} | columns).to_csv("photos/metadata.csv", index=False)
        check("photos")


def test_no_photo_or_label_is_dropped(model, rows):
    tables = {
        "004": rows.drop(4),
        "gone.png": pd.concat([rows, rows[:1].assign(file_name="gone.png")]),
        "000": pd.concat([rows, rows[:1].assign(label="bee")]),
        "005": rows.assign(label=rows.label.mask(rows.index == 5)),
        "--id-column": rows[["label", "number"]],
    }
    for message, table in tables.items():
        write("labels.csv", table)
        with pytest.raises(ValueError, match=message):
            ts.image_folder("flat", model, labels="labels.csv", skip_bad=True)
    with pytest.raises(ValueError, match="no value in a column 'patient'"):
        ts.image_folder("photos", model, unit_column="patient")


def test_parquet_is_read_in_any_order(check, rows, model):
    unpack = _shards.Unpacker()
    for row in (3, 4, 9, 9, 1):
        assert unpack(Path(f"hub/test-0.parquet#{row}")).data == Path(f"flat/{row:03}.png").read_bytes()
    check("hub", workers=1)
    shard("all [*].parquet", rows.assign(number=0))
    check("all [*].parquet", labels="labels.csv")
    images = ts.image_folder("hub", model).dataset
    assert images.paths[18] == Path("hub/test-1.parquet#1/018.png")
    assert torch.equal(images[18][0], ts.image_folder("flat", model).dataset[18][0])


def test_the_labels_in_parquet(check, rows, model):
    shard("two.parquet", rows, columns=("fine_label", "coarse_label"))
    check("two.parquet", label_column="fine_label")
    shard("none.parquet", rows.assign(number=-1))
    assert ts.image_folder("none.parquet", model).dataset.targets is None
    shard("some.parquet", rows.assign(number=rows.number.mask(rows.index == 3, -1)))
    shard("odd.parquet", rows, names=NAMES[:2]), shard("hub/train-0.parquet", rows[:1])
    Path("cut.parquet").write_bytes(Path("two.parquet").read_bytes()[:-9])
    for source, message in {
        "two.parquet": "fine_label, coarse_label.*--label-column",
        "some.parquet": "#3.003.png.* have no label",
        "odd.parquet": "names 2 classes",
        "hub": "test, train in hub are splits",
        "cut.parquet": "not a whole parquet file",
    }.items():
        with pytest.raises(ValueError, match=message):
            ts.image_folder(source, model)


@pytest.mark.parametrize("source", SOURCES)
def test_every_command_gives_what_class_folders_give(source, run):
    assert run(f"fit {source} {MODEL} --probe -o q") == run(f"fit photos {MODEL} --probe -o p")
    assert run(f"evaluate q {source} --json") == run("evaluate p photos --json")
    run(f"evaluate q {source} --unlabelled --report a.html --embed-photos")
    assert "data:image/jpeg" in Path("a.html").read_text("utf-8")
    found, expected = (lines(run(f"predict p {x.split(' --')[0]}")) for x in (source, "photos"))
    assert [x | {"path": ""} for x in found] == [x | {"path": ""} for x in expected]
    counts = [json.loads(run(f"monitor p {x} --state s --json")) for x in (source, "photos")]
    assert counts[0]["labelled_rows"] > 0 and not counts[1]["counted"]


@pytest.mark.parametrize("source", SOURCES)
def test_collect_keeps_units_and_goes_on_where_it_stopped(source, run, monkeypatch, rows):
    command, read, read_image = f"collect {source} {MODEL} --batch-size 8", [], _folders.read_image

    def reading(photo, least):
        read.append(photo)
        if len(read) == 20:
            raise KeyboardInterrupt
        return read_image(photo, least)

    monkeypatch.setattr(_folders, "read_image", reading)
    with pytest.raises(SystemExit):
        run(f"{command} --unit-column patient -o a.npz")
    run(f"{command} --unit-column patient -o a.npz")
    assert "did 16 images" in run.output.err
    found = ts.Outputs.load("a.npz")
    assert found.units.bincount().tolist() == [2] * 15
    assert found.labels.tolist() == [[847, 309, 292][x] for x in rows.number]
    assert run("fit a.npz --alpha 0.2 -o p") == run(
        f"fit {source} {MODEL} --unit-column patient --alpha 0.2 -o q"
    )


def test_class_folders_take_units_from_their_metadata(model, rows):
    names = [x.relative_to("photos").as_posix() for x in sorted(Path("photos").glob("*/*"))]
    pd.DataFrame({"file_name": names, "patient": rows.patient}).to_csv("photos/metadata.csv", index=False)
    [(_, y, more)] = ts.image_folder("photos", model, unit_column="patient")
    [(_, none, same)] = ts.image_folder("photos", model, labels=None, unit_column="patient")
    assert len(y.unique()) == 3 and none is None and more == same == {"units": rows.patient.tolist()}


def test_scores_beside_photos_are_a_table_if_the_user_says_so(run, refused):
    duckdb.execute(
        "COPY (SELECT image, label, label / 3 - 1 AS a, 2.5 AS b, hash(image) % 999 / 300 AS c "
        "FROM 'hub/*.parquet') TO 'both.parquet'"
    )
    refused("fit both.parquet -o p", "--ignore-column")
    assert "on 30 rows" in run("fit both.parquet --ignore-column image --trust labels --trust copies -o p")


def test_a_class_file_names_numbered_labels_for_a_probe(run, rows):
    write("labels.csv", rows.assign(label=rows.number))
    Path("classes.txt").write_text("\n".join(NAMES))
    run(f"fit flat --labels labels.csv {MODEL} --probe --classes classes.txt --alpha 0.2 -o p")
    assert run("evaluate p flat --labels labels.csv --json") == run("evaluate p photos --json")
    assert list(ts.load("p").classes) == NAMES


def test_the_environment_names_the_device(refused, monkeypatch):
    monkeypatch.setenv("TORCHSETS_DEVICE", "warp")
    refused(f"fit photos {MODEL} -o p", "device 'warp' is not available")

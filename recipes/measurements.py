"""Labelled measurements, from scikit-learn or from a CSV file."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import extras

with extras.needed():
    from sklearn import datasets

BUNDLED = {"wine": datasets.load_wine, "iris": datasets.load_iris}


@dataclass
class Measurements:
    source: str  # "wine", "iris", or a UTF-8 CSV file whose first line names its columns.
    traits: list[str]  # The columns to use.
    label: str = "class"  # For a file, the column of class names.
    delimiter: str = ","

    def __post_init__(self) -> None:
        if not self.traits or len(self.delimiter) != 1:
            raise ValueError("give at least one of traits, and a delimiter of one character")


def load(settings: Measurements) -> tuple[Tensor, list[str]]:
    """The traits [n, d], and each row's class name."""
    if settings.source in BUNDLED:
        data = BUNDLED[settings.source]()
        columns = _columns(list(data.feature_names), settings.traits, settings.source)
        return torch.tensor(data.data[:, columns]), data.target_names[data.target].tolist()

    try:
        with Path(settings.source).open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=settings.delimiter, skipinitialspace=True)
            lines = [
                (reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()
            ]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{settings.source} is not CSV in UTF-8; save it as that ({error})") from error
    if len(lines) < 2:
        raise ValueError(f"{settings.source} needs a line of column names, and then rows")
    (_, header), *rows = lines
    where = f"{settings.source}, split at data.delimiter = {settings.delimiter!r},"
    label, *columns = _columns(header, [settings.label, *settings.traits], where)
    values = []
    for number, row in rows:
        if len(row) != len(header) or not row[label]:
            raise ValueError(
                f"{settings.source}, line {number}: expected {len(header)} cells with a class, got {row}"
            )
        values.append([_number(row[column], f"{settings.source}, line {number}") for column in columns])
    return torch.tensor(values, dtype=torch.float64), [row[label] for _, row in rows]


def _columns(header: list[str], wanted: list[str], where: str) -> list[int]:
    if odd := [name for name in wanted if header.count(name) != 1]:
        raise ValueError(
            f"{where} needs exactly one column named {odd[0]!r}, but its first line has {header}"
        )
    return [header.index(name) for name in wanted]


def _number(text: str, where: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"{where}: {text!r} is not a number such as 1234.5; mend or drop that row")

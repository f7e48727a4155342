"""The checks of arguments and rows, and when they run."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core.devices import small_array, to_device, tracing
from torchsets._core.errors import RowError


class Checker:
    """Looks for bad rows at once. On an accelerator, each look waits for the device."""

    def bad_row(self, flags: Callable[[], Tensor]) -> int | None:
        """The first row with a true entry in `flags()` [B, …]. None if there is none, or while tracing."""
        return None if tracing() else self._first(flags())

    def nan_row(self, x: Tensor) -> int | None:
        """The first row of `x` [B] that is NaN."""
        if (array := small_array(x)) is not None and not math.isnan(array.item(array.argmax())):
            return None
        return self.bad_row(x.isnan)

    def found_any(self) -> bool:
        """Whether a look that was put off has found a bad row."""
        return False

    def _first(self, bad: Tensor) -> int | None:
        return int(bad.nonzero()[0, 0]) if bad.any() else None


class Deferred(Checker):
    """Finds nothing on an accelerator until `found_any`, which waits once for all the looks."""

    def __init__(self) -> None:
        self._pending: list[Tensor] = []

    def _first(self, bad: Tensor) -> int | None:
        if bad.is_cpu:
            return super()._first(bad)
        self._pending.append(bad.any())
        return None

    def found_any(self) -> bool:
        flags = self._pending
        return bool(flags and torch.stack([flag.to(flags[0].device) for flag in flags]).any())


class _Never(Checker):
    def bad_row(self, flags: Callable[[], Tensor]) -> None:
        return None


AT_ONCE, NEVER = Checker(), _Never()


MAX_CLASSES = 1_000_000


def number(name: str, value: Any, low: float, high: float = math.inf, ends: str = "[)") -> float:
    """Return `value` as a float between `low` and `high`. `ends` says which ends belong, such as "(]"."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.detach().cpu().numpy()[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    # A float32 0.1 stands for the decimal that was typed, not for 0.10000000149.
    x = float(str(value)) if isinstance(value, np.floating) else float(value)
    if not (low < x < high or (x == low and ends[0] == "[") or (x == high and ends[1] == "]")):
        raise ValueError(f"{name} must lie in {ends[0]}{low:g}, {high:g}{ends[1]}, got {value}")
    return x


def integer(name: str, value: Any, low: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def module(name: str, value: Any, example: str) -> torch.nn.Module:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be an instance of nn.Module, such as {example}; got {value!r}")
    return value


def tensor(name: str, value: Any) -> Tensor:
    """A tensor from a tensor, a NumPy array of any layout, or nested lists."""
    if isinstance(value, Tensor):
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from error
    if array.dtype.kind not in "biuf":
        found = "strings" if array.dtype.kind in "US" else type(value).__name__
        raise TypeError(f"{name} must hold numbers, got {found}; pass a numeric tensor, array or list")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def table(name: str, value: Any) -> Tensor:
    """A copy of a setting's numbers, as float64 on the CPU."""
    return tensor(name, value).detach().to("cpu", torch.float64, copy=True)


def result_of_g(g: Callable[..., Any], *arguments: Tensor) -> Tensor:
    """`g(*arguments)` as float64 on the CPU."""
    try:
        return table("g", g(*arguments))
    except RuntimeError as error:
        raise TypeError(
            f"g must work on whole tensors, but it failed: {error}. In place of if, max and min, use "
            "torch.where and .clamp"
        ) from error


def floats(name: str, value: Any) -> Tensor:
    """Like `tensor`, in at least float32."""
    x = tensor(name, value)
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def frozen(x: Tensor) -> tuple[Any, ...]:
    """A table as nested tuples, which cannot be changed."""
    return tuple(x.tolist() if x.ndim == 1 else map(frozen, x))


def first(flags: Tensor) -> int:
    """The index of the first true entry of `flags` [B]."""
    return int(flags.nonzero()[0])


def finite(name: str, x: Tensor, checker: Checker = AT_ONCE) -> Tensor:
    if (row := checker.bad_row(lambda: ~x.isfinite())) is not None:
        raise RowError(row, name + " must be finite, but row {row} holds NaN or infinity; mend or drop it")
    return x


def same_classes(found: int, expected: int, source: str) -> None:
    if found != expected:
        raise ValueError(
            f"got {found} classes, but {source} has {expected}; both must list the same classes in one order"
        )


def class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(
            f"got more than the limit of {MAX_CLASSES} classes; give one row for each example, and one "
            "column or line for each class"
        )


def _class_matrix(name: str, value: Any) -> Tensor:
    x = floats(name, value)
    if x.ndim == 1 or (x.ndim == 2 and x.shape[1] < 2):
        raise ValueError(
            f"{name} must have shape [B, N] with N >= 2, got {list(x.shape)}. For a binary model with one "
            "output, give two columns: torch.column_stack([torch.zeros_like(z), z]) for a logit z, or "
            "torch.column_stack([1 - p, p]) for a probability p. For a single row, use x[None]"
        )
    if x.ndim != 2:
        raise ValueError(f"{name} must have shape [B, N], got {list(x.shape)}")
    class_count(x.shape[1])
    return x


def _sum_tolerance(classes: int) -> float:
    """Room for rows that were saved in float16 or with three decimals."""
    return min(0.5, 0.01 + 0.0005 * classes)


def is_distribution(x: Tensor) -> Tensor:
    """Which rows of `x` [B, N] are probabilities up to rounding, as [B]."""
    return (x.amin(1) >= 0) & ((x.sum(1) - 1).abs() <= _sum_tolerance(x.shape[1]))


def _is_rounded_distribution(x: Tensor) -> Tensor:
    """Which rows of `x` [B, N] are what probabilities can become with two decimals, as [B].

    Any entry may have lost 0.005, but only one above 0 can have gained it. A row keeps half of its mass.
    """
    cents = (100 * x).round()
    excess = cents.sum(1) - 100
    is_near = (2 * excess <= cents.count_nonzero(1)) & (-2 * excess <= x.shape[1]) & (excess.abs() <= 50)
    return is_near & ((100 * x - cents).abs().amax(1) < 1e-3) & in_unit_range(x)


def passes_for_distribution(x: Tensor) -> Tensor:
    """Which rows of `x` [B, N] `probs` takes, as [B]."""
    return is_distribution(x) | _is_rounded_distribution(x)


def probs(value: Any, checker: Checker = AT_ONCE) -> Tensor:
    """Probabilities [B, N] in at least float32, neither renormalised nor clamped."""
    x = _class_matrix("probs", value)
    if checker.bad_row(lambda: ~is_distribution(x)) is None:
        return x
    if (row := checker.bad_row(lambda: ~passes_for_distribution(x))) is not None:
        finite("probs", x.clamp(min=0))  # -inf counts as negative, below.
        raise RowError(
            row,
            f"probs must not be negative, and each row must sum to 1 within {_sum_tolerance(x.shape[1]):g}; "
            f"row {{row}} has the minimum {x[row].min():.4g} and the sum {x[row].sum():.4g}. If these are "
            'logits, apply softmax(-1) first, or give them as logits to SetClassifier(outputs="logits"). If '
            "they were rounded, save them with more decimals",
        )
    return x


def logits(value: Any, checker: Checker = AT_ONCE) -> Tensor:
    """Logits [B, N] in at least float32. An entry of -inf is a masked class."""
    x = _class_matrix("logits", value)
    if (row := checker.bad_row(lambda: ~x.amax(1).isfinite())) is not None:
        raise RowError(row, "logits: row {row} holds NaN or +inf, or nothing but -inf; mend or drop that row")
    return x


def _label_matrix(name: str, value: Any) -> Tensor:
    x = floats(name, value)
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"{name} must have shape [B, N], one column for each label; got {list(x.shape)}")
    class_count(x.shape[1])
    return x


def in_unit_range(x: Tensor) -> Tensor:
    """Which rows of `x` [B, N] lie wholly in [0, 1], as [B]."""
    return (x.amin(1) >= 0) & (x.amax(1) <= 1)


def label_probs(value: Any, checker: Checker = AT_ONCE) -> Tensor:
    """Each label's own probability, [B, N] in at least float32."""
    x = _label_matrix("probs", value)
    if (row := checker.bad_row(lambda: ~in_unit_range(x))) is not None:
        finite("probs", x.clamp(min=0))
        raise RowError(
            row,
            f"probs must lie in [0, 1], but row {{row}} ranges from {x[row].min():.7g} to "
            f"{x[row].max():.7g}. If these are logits, apply a sigmoid first, or give them to "
            'SetClassifier(outputs="multilabel")',
        )
    return x


def label_logits(value: Any, checker: Checker = AT_ONCE) -> Tensor:
    """Each label's own logit, [B, N] in at least float32. An entry of -inf is a masked label."""
    x = _label_matrix("logits", value)
    finite("logits", x.amax(1).clamp(min=0), checker)
    return x


def column(name: str, value: Any, rows: int | None = None) -> Tensor:
    """One value for each row, [B], from [B] or [B, 1]."""
    x = tensor(name, value)
    flat = x[:, 0] if x.ndim == 2 and x.shape[1] == 1 else x
    if flat.ndim != 1 or (rows is not None and flat.shape[0] != rows):
        raise ValueError(
            f"{name} must hold one value for each row, with shape [{'B' if rows is None else rows}]; "
            f"got {list(x.shape)}"
        )
    return flat


def per_row(name: str, value: Any, reference: Tensor) -> Tensor:
    """An entry of any shape for each row of `reference`, as [B, …] on its device."""
    x = tensor(name, value).detach()
    if x.shape[:1] != reference.shape[:1]:
        raise ValueError(f"{name} must have one entry for each of {len(reference)} rows, got {list(x.shape)}")
    return to_device(x, reference.device)


def integers(name: str, value: Any, rows: int | None = None) -> Tensor:
    x = column(name, value, rows)
    if (x.is_floating_point() or x.dtype == torch.bool) and len(x):
        raise TypeError(f"{name} must be integers, got {x.dtype}; convert them, as with .long()")
    return x.long()


def labels(value: Any, reference: Tensor) -> Tensor:
    """Class indices [B] for the rows of `reference` [B, N], on its device."""
    rows, classes = reference.shape
    y = integers("labels", value, rows)
    if ((y < 0) | (y >= classes)).any():
        raise ValueError(
            f"labels must lie in 0..{classes - 1} for {classes} classes, got {int(y.min())}..{int(y.max())}; "
            "number the classes from 0, and drop rows without a label"
        )
    return y.to(reference.device)


def mask(
    value: Any, reference: Tensor | None = None, name: str = "mask", checker: Checker = AT_ONCE
) -> Tensor:
    """Sets as a boolean [B, N], with the shape and device of `reference` if that is given."""
    x = tensor(name, value)
    if x.ndim != 2 or (reference is not None and x.shape != reference.shape):
        expected = "[B, N]" if reference is None else list(reference.shape)
        raise ValueError(f"{name} must have shape {expected}, got {list(x.shape)}")
    if x.dtype != torch.bool and checker.bad_row(lambda: (x != 0) & (x != 1)) is not None:
        raise TypeError(f"{name} must be boolean, or 0 and 1; got other values of {x.dtype}")
    return x.bool() if reference is None else x.bool().to(reference.device)


def is_multi_hot(labels: Any, reference: Tensor) -> bool:
    """Whether `labels` has a column for each class of `reference` [B, N]. One column lists classes."""
    return (
        reference.ndim == 2
        and reference.shape[1] > 1
        and tensor("labels", labels).shape[1:] == reference.shape[1:]
    )


def multi_hot(value: Any, reference: Tensor) -> Tensor:
    """The true labels as a boolean [B, N], with the shape and device of `reference`."""
    y = tensor("labels", value)
    if y.shape != reference.shape:
        raise ValueError(
            f"labels must be multi-hot, of shape {list(reference.shape)} with 1 for each true label; got "
            f"{list(y.shape)}. For one true class a row, use torch.nn.functional.one_hot"
        )
    refuse_soft_labels(y)
    return mask(y, reference, "labels")


def refuse_soft_labels(y: Tensor) -> None:
    if y.is_floating_point() and ((y > 0) & (y < 1)).any():
        raise TypeError(
            "labels has a column for each class with values between 0 and 1, as soft labels do; give each "
            "row's true class, such as labels.argmax(1), or 0 and 1 for several true labels a row"
        )


def uncertainty(value: Any, rows: int | None = None, checker: Checker = AT_ONCE) -> Tensor:
    s = floats("uncertainty", column("uncertainty", value, rows))
    if (row := checker.bad_row(s.isnan)) is not None:
        raise RowError(row, "uncertainty is NaN in row {row}; mend or drop that row")
    return s


def non_negative(name: str, value: Any, reference: Tensor, checker: Checker = AT_ONCE) -> Tensor:
    """A finite value of at least 0 for each row of `reference`, as [B] on its device."""
    x = finite(name, floats(name, column(name, value, reference.shape[0])), checker)
    if (row := checker.bad_row(lambda: x < 0)) is not None:
        raise RowError(
            row, f"{name} must not be negative, but row {{row}} holds {x[row]:g}; let 0 be the best"
        )
    return to_device(x, reference.device)


def per_class(name: str, value: Any) -> Tensor:
    """A copy of a finite value of at least 0 for each class, as float64 [N] on the CPU."""
    x = table(name, value)
    x = x[:, 0] if x.shape[1:] == (1,) else x
    if x.ndim != 1:
        raise ValueError(f"{name} must hold one number for each class, with shape [N]; got {list(x.shape)}")
    if (bad := ~x.isfinite() | (x < 0)).any():
        raise ValueError(
            f"{name} must not be negative, infinite or NaN, but class {first(bad)} has {x[bad][0]:g}"
        )
    return x


def some_rows(name: str, rows: int) -> None:
    if rows == 0:
        raise ValueError(f"{name} has no rows; give at least one")

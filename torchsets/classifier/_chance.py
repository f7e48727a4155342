"""Notice labels that do not mean what the model's classes do."""

from torchsets._core.errors import warn
from torchsets.outputs._batch import Batch

_ROWS = 256


def warn_if_at_chance(batch: Batch) -> None:
    """For a batch before any step. A few of its rows will do.

    The model must be right as seldom as a guess. So that a weak model is not blamed on the labels, it must
    also be confident, or give rows of one label the same wrong class, or have labels for its first few
    classes
    only.
    """
    if batch.labels is None or batch.kind.multilabel:
        return
    rows, classes = slice(None, None, 1 + len(batch) // _ROWS), batch.class_count
    values, labels = batch.values[rows].float(), batch.labels[rows]
    predicted = values.argmax(1)
    count, hits = len(labels), int((predicted == labels).sum())
    if hits > count / classes + 3 * (count / classes * (1 - 1 / classes)) ** 0.5:
        return
    top = (values.softmax(1) if batch.kind.field == "logits" else values).amax(1).clamp(max=1)
    is_confident = (
        top.mean() > 1 / classes + 0.4 and hits < top.sum() - 4 * (top * (1 - top)).sum().add(1).sqrt()
    )
    same_label, same_class = ((x[:, None] == x).triu(1) for x in (labels, predicted))
    by_chance = same_label.sum() * same_class.sum() / max(1, count * (count - 1) / 2)
    is_consistent = (same_label & same_class).sum() > 1.5 * by_chance + 5 * (by_chance + 1).sqrt()
    last = int(batch.labels.max())
    is_renumbered = count >= 12 and 4 * (last + 1) <= classes
    if is_confident or is_consistent or is_renumbered:
        cause = (
            f"The labels are only 0..{last}, so they were probably renumbered, as ImageFolder does"
            if is_renumbered
            else "The labels probably number the classes in another order, or belong to other rows"
        )
        warn(
            f"the model's top-1 accuracy is at chance: {hits} of {count} rows, with {classes} classes. "
            f"{cause}. Give the model's own labels, as torchsets.image_folder does; for classes that it does "
            "not know, train a probe"
        )

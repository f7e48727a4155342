"""The arguments of each command."""

import argparse
from typing import Any, NoReturn

from torchsets._core import __version__
from torchsets._core.errors import WORDS

_INPUTS = """\
A folder of images has a folder for each class, named as the model names it,
or a table of labels. Images may also lie inside .parquet files.
A table (.csv, .tsv, .parquet, .json) has a column for each class, and one named
label. Lists of top classes, or one class and its confidence, work too.
A file of outputs is an .npz, .safetensors or .pt (a dict of tensors) that holds
`logits` or `probs`, of shape [rows, classes], and `labels`, numbered from 0.
An .npy, or a lone tensor, holds just the logits or probabilities."""

_COMMANDS = {
    "fit": (
        "Calibrate a predictor on labelled rows that the model never trained on.",
        "torchsets fit photos/heldout --model timm:resnet18.a1_in1k --alpha 0.05 -o p.safetensors",
        "torchsets fit scores.csv --auto --risk 0.02 -o q.safetensors",
        "torchsets fit scores.csv --classes tree.txt --risk 0.05 --coarse -o q.safetensors",
        "torchsets fit scores.csv --costs costs.csv --review-cost 1 -o q.safetensors",
        "torchsets fit logits.npy --labels labels.npy -o q.safetensors --config my.toml",
    ),
    "predict": (
        "Print each row's set as a line of JSON or CSV.",
        "torchsets predict p.safetensors new_photos one.jpg > sets.jsonl",
        "torchsets predict q.safetensors new.csv --format csv > sets.csv",
    ),
    "evaluate": (
        "Test a predictor's promises on new rows. Without labels, look for drift.",
        "torchsets evaluate p.safetensors photos/test --report report.html",
        "torchsets evaluate q.safetensors test.csv --strict --json",
    ),
    "collect": (
        "Run a model on images once, and keep its outputs for the other commands.",
        "torchsets collect photos/heldout --model timm:resnet18.a1_in1k -o heldout.npz",
    ),
    "monitor": (
        "Count new rows towards an alarm, whose exit status is 3. Run it as often as you like.",
        "torchsets monitor p.safetensors photos/today --state p.state",
    ),
    "export": (
        "Write a predictor as one ONNX file, with its model and preprocessing, and check that file.",
        "torchsets export p.safetensors photos/test -o p.onnx",
        "torchsets export q.safetensors -o q.onnx",
    ),
    "plan": (
        "Say how many labelled rows a target needs, before anyone labels them.",
        "torchsets plan --alpha 0.1 --margin 0.01",
        "torchsets plan --risk 0.05 --classes 10",
        "torchsets plan --labels 300",
    ),
    "label": (
        "Say which rows to label, a round for each run, and let the model label as many more as it may.",
        "torchsets label photos --model timm:resnet18.a1_in1k --risk 0.05 --budget 300 -o labels.csv",
        "torchsets label embeddings.npz --classes classes.txt --risk 0.05 --budget 300 -o labels.csv",
    ),
}


def _number(metavar: str) -> dict[str, Any]:
    return {"type": float, "metavar": metavar}


_FLAG, _COUNT = {"action": "store_true"}, {"type": int, "metavar": "N"}
_CHANNELS = {"type": lambda text: [float(x) for x in text.split(",")], "metavar": "R,G,B"}
_FILE, _NAME, _NEEDED = {"metavar": "FILE"}, {"metavar": "NAME"}, {"required": True}
_BATCHING = "fit predict evaluate collect monitor label"
_ALL, _LOADING = f"{_BATCHING} export", "fit predict evaluate monitor label export"
_LABELLED, _NAMING = "fit evaluate collect monitor", "fit predict collect label"
_RUNNING = "fit collect label"

# By group: each option, the commands that have it, its help, and its settings.
_OPTIONS: dict[str, list[tuple[str, str, str, dict[str, Any]]]] = {
    "the predictor": [
        ("--alpha", "fit", "the fraction of sets that may miss; by default 0.1", _number("A")),
        ("--risk", "fit", "answer one class or abstain, with at most R wrong answers", _number("R")),
        (
            "--delta",
            "fit",
            "the chance that this may fail; for --risk, by default 0.05, or none for no certificate",
            {"type": lambda text: "none" if text.lower() == "none" else float(text), "metavar": "D"},
        ),
        ("--coarse", "fit", "with --risk: answer a class, else a group of the tree, else nothing", _FLAG),
        (
            "--costs",
            "fit",
            "give the cheapest answer; a row for each true class, a column for each answer",
            _FILE,
        ),
        (
            "--review-cost",
            "fit",
            "leave a row to a person, at this cost, where that is cheaper",
            _number("C"),
        ),
        ("--auto", "fit", "learn better probabilities, and choose what serves --alpha or --risk best", _FLAG),
        ("--unknown", "fit", "flag strange rows, and at most this fraction of ordinary ones", _number("A")),
        (
            "--priors-from",
            "fit",
            "unlabelled new rows, from which to estimate the mix of classes",
            {"metavar": "NEW"},
        ),
        ("--allowed", "fit predict evaluate", "the classes that can occur, one on each line", _FILE),
        ("--config", "fit", "a TOML file with the rule, selector and head; by default LAC", _FILE),
        ("--name", "fit", "which of the config's [predictors.NAME] to fit", {}),
        (
            "--set",
            "fit",
            "replace a setting, as in rule.by=class",
            {"dest": "overrides", "action": "append", "default": [], "metavar": "KEY=VALUE"},
        ),
    ],
    "the target": [
        ("--alpha", "plan", "the fraction of sets that may miss", _number("A")),
        ("--risk", "plan", "the fraction of answers that may be wrong", _number("R")),
        ("--delta", "plan", "the chance of missing the target; by default 0.05", _number("D")),
        ("--labels", "plan", "ask instead what so many labels can promise", _COUNT),
        ("--margin", "plan", "how far coverage may stray, or the true risk lies below R", _number("M")),
        ("--classes", "plan", "how many classes get a promise of their own", _COUNT),
        ("--accept-rate", "plan", "the fraction of rows to answer; by default 0.5", _number("F")),
    ],
    "the promise": [
        ("--risk", "label", "the fraction of the model's labels that may be wrong", _number("R") | _NEEDED),
        ("--budget", "label", "the most labels to ask for; it may be raised later", _COUNT | _NEEDED),
        ("--delta", "label", "the chance that more are wrong; by default 0.05", _number("D")),
        ("--on-average", "label", "promise the risk only on average, which labels more", _FLAG),
        ("--seed", "label", "fixes which rows are drawn", _COUNT | {"default": 0}),
        ("--probe", "label", "learn the classes of --classes, in place of the model's own", _FLAG),
        (
            "--labels",
            "label",
            "labels that you have, or an export from Label Studio; may be repeated",
            _FILE | {"action": "append", "default": []},
        ),
    ],
    "the alarm": [
        (
            "--state",
            "monitor",
            "what has been seen so far; a new file starts anew",
            _FILE | {"required": True},
        ),
        ("--delta", "monitor", "the chance of a false alarm, ever; by default 0.05", _number("D")),
        ("--late", "monitor", "these rows were fed before, and only their labels are new", _FLAG),
    ],
    "the result": [
        ("--format", "predict", "by default JSON lines", {"choices": ["json", "csv"], "default": "json"}),
        ("--nodes", "predict", "also name each set by the fewest nodes of the class tree", _FLAG),
        ("--json", "evaluate monitor plan", "print one JSON object", _FLAG | {"dest": "as_json"}),
        (
            "--report",
            "evaluate",
            "also write a page with the verdict, plots and worst errors",
            {"metavar": "FILE.html"},
        ),
        ("--embed-photos", "evaluate", "put the photos into that page, in place of links to them", _FLAG),
        ("--strict", "evaluate", "exit with status 3 if a promise is broken", _FLAG),
    ],
    "images": [
        (
            "--model",
            _ALL,
            "timm:NAME, torchvision:NAME, hf:NAME, FILE.onnx, FILE.pt2 or py:MODULE:FUNCTION; a predictor "
            "knows its own, but the last two run as code, and only if you name them",
            _NAME,
        ),
        ("--checkpoint", _ALL, "the model's weights, in place of its makers'", _FILE),
        ("--size", _RUNNING, "give the model N x N pixels, in place of the makers' size", _COUNT),
        ("--mean", _RUNNING, "for a model of your own: subtract it from pixels in [0, 1]", _CHANNELS),
        ("--std", _RUNNING, "and then divide by this", _CHANNELS),
        ("--whole-jpegs", _RUNNING, "decode large JPEGs at their full size, which is slower", _FLAG),
        ("--probe", "fit collect", "the classes are your own, to be learned from features", _FLAG),
        ("--map", _LABELLED, 'which class a folder means, as TOML: crane = "n02012849"', _FILE),
        ("--views", "fit collect", "average over up to 6 views of each image, for smaller sets", _COUNT),
        ("--device", _ALL, "such as cpu or cuda; by default the fastest", {"default": "auto"}),
        ("--batch-size", _BATCHING, "by default 32", _COUNT | {"default": 32}),
        ("--workers", _BATCHING, "threads that decode; by default one for each core, up to 8", _COUNT),
        ("--skip-bad", _BATCHING, "leave out images that cannot be read, and count them", _FLAG),
    ],
    "labels, tables and arrays": [
        ("--labels", _LABELLED, "the labels in a file of their own, joined by id if it has one", _FILE),
        (
            "--unlabelled",
            "evaluate collect monitor",
            "take no labels, as where folders are not classes",
            _FLAG,
        ),
        ("--label-column", _ALL, "the column or array that has the labels", _NAME),
        ("--id-column", _ALL, "the column by which to know each row", _NAME),
        (
            "--ignore-column",
            _LOADING,
            "a column that is no class; may be repeated",
            _NAME | {"action": "append", "default": []},
        ),
        ("--scores", _LOADING, "the array or column that has the scores, or their columns' prefix", _NAME),
        ("--prediction-column", _LOADING, "the class that a line's one score is for", _NAME),
        (
            "--label-order",
            "fit evaluate monitor",
            "whether labels that are numbers count the columns of scores, or the classes",
            {"choices": ["columns", "classes"]},
        ),
    ],
    "checks of the data": [
        ("--unit-column", _LABELLED, "rows with the same value there belong together, as a patient's", _NAME),
        (
            "--trust",
            _LOADING,
            f"go past a check that you know to be mistaken: {', '.join(WORDS)}",
            _NAME | {"action": "append", "default": [], "choices": list(WORDS)},
        ),
    ],
    "the classes": [
        ("--classes", _NAMING, "their names or tree: lines such as a/b/name, JSON, or a table", _FILE),
        ("--separator", _NAMING, 'what divides the ranks in that file; "" for plain names', {"metavar": "C"}),
        ("--ranks", _NAMING, "the columns of that file that make the tree, from the top", {"metavar": "A,B"}),
    ],
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, examples: list[str], **options: Any) -> None:
        epilog = "\n  ".join([f"{_INPUTS}\n\nexample:", *examples])
        super().__init__(
            epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        [example for _, example, *_ in _COMMANDS.values()],
        prog="torchsets",
        description="Prediction sets and abstention, from a model and images, or from its outputs.",
    )
    top.add_argument("--version", action="version", version=f"torchsets {__version__}")
    subparsers = top.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(name, help=text, description=text, examples=examples)
        for name, (text, *examples) in _COMMANDS.items()
    }
    fit, predict, evaluate, collect, monitor, export, _, label = commands.values()
    fit.add_argument("heldout", metavar="HELDOUT", help="a folder of images, a table or a file of outputs")
    collect.add_argument("images", nargs="+", metavar="FOLDER", help="folders or images")
    label.add_argument("pool", metavar="POOL", help="a folder of images, a table or a file of outputs")
    targets = (fit, "PREDICTOR"), (collect, "FILE.npz"), (label, "FILE.csv"), (export, "FILE.onnx")
    for command, written in targets:
        command.add_argument("-o", "--output", required=True, metavar=written, help="the file to write")
    for command in (predict, evaluate, monitor, export):
        command.add_argument("predictor", metavar="PREDICTOR", help="a file from `torchsets fit` or ts.save")
    predict.add_argument("outputs", nargs="+", metavar="NEW", help="folders and images, or one table or file")
    rows = "a folder of images, a table, a file of outputs, or a log of an exported file's answers"
    evaluate.add_argument("outputs", metavar="TEST", help=rows)
    monitor.add_argument("outputs", metavar="NEW", help=rows)
    export.add_argument(
        "rows",
        nargs="*",
        metavar="CHECK",
        help="photos to check it on; or scores, for a file that takes those",
    )
    for command in (fit, evaluate, monitor):
        command.add_argument(
            "more", nargs="*", default=[], metavar="MORE", help="more folders or parquet files of images"
        )
    for name, command in commands.items():
        for heading, options in _OPTIONS.items():
            group = command.add_argument_group(heading)
            for flag, users, text, settings in options:
                if name in users.split():
                    group.add_argument(flag, help=text, **settings)
    return top

"""Word the library's messages for the command line, where settings are options and not Python's arguments."""

import re

_VALUE = r'(?:"[^"]*"|\[[^\]]*\]|True)?'
_OPTIONS = "risk|alpha|delta|margin|accept_rate|review_cost|budget|classes|allowed|separator|ranks|size"
_SETTINGS = {"outputs": "", "loss": "", "by": "rule.", "average": "rule."}
_REWORDINGS: list[tuple[str, str]] = [
    # A message that names both keeps the option.
    (r" \(--separator\)", ""),
    (rf"\b\w+={_VALUE} \(((?:fit )?--[^()]*)\)", r"\1"),
    (rf" \(\w+={_VALUE}\)", ""),
    (r"ts\.\w+ \(((?:fit )?--[^()]*)\)", r"\1"),
    (r"with Outputs\(per_row=.*?\(fit --allowed\)", "with fit --allowed"),
    (r"with labels= or a --map", "with a --map"),
    (r"ts\.save or |: ts\.auto\(.*?\)| or, in Python, .*? to ts\.load|pass the model to ts\.load, or ", ""),
    (
        r", or give Outputs\(\w+=…\)( with \w+)?|, or give ts\.load check_weights=False and calibrate again",
        "",
    ),
    (r"\b[Cc]all calibrate( on the classifier)?( again)?", "run torchsets fit again"),
    (r"(?<= )delta=None\b", "--delta none"),
    *((rf'(?<= ){name}="(\w+)"', rf"--set {part}{name}=\1") for name, part in _SETTINGS.items()),
]


def with_options(message: str) -> str:
    """Such as `--risk 0.05` for `risk=0.05`. The settings within a part's title stay as they are."""
    for pattern, replacement in _REWORDINGS:
        message = re.sub(pattern, replacement, message)

    def option(found: re.Match[str]) -> str:
        return f"--{found[1].replace('_', '-')} {found[2]}".rstrip()

    return re.sub(
        rf'(?<= )({_OPTIONS})=("[^"]*"|[0-9.e-]*[0-9]|)(?=[,.;:]?(?: |$))(?![^()]*\))', option, message
    )

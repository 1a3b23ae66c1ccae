"""A table for a paper. Values from users' configs stay plain text in it."""

import re

_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # after a line's end, LaTeX would read either of these as an argument
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_NUMBER = re.compile(r"[+-]?[\d,.]+[kMBT]?( ± [\d,.]+[kMBT]?)?|")


def tabular(cells: list[list[str]]) -> str:
    """Return a `tabular` of the cells, header first. Columns of numbers are set to the right."""
    header, *body = cells
    columns = "".join(
        "r" if all(map(_NUMBER.fullmatch, column)) else "l" for column in zip(*body, strict=True)
    )
    lines = [
        r"% Needs \usepackage{booktabs}. Each figure is a mean over seeds, with its 95% interval.",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        _line(header),
        r"\midrule",
        *map(_line, body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _line(cells: list[str]) -> str:
    return " & ".join(map(_escape, cells)) + r" \\"


def _escape(text: str) -> str:
    escaped = "".join(_COMMANDS.get(character, character) for character in " ".join(text.split()))
    return f"$-${escaped[1:]}" if text.startswith("-") and _NUMBER.fullmatch(text) else escaped

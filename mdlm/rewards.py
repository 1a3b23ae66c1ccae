"""Reward functions for Sudoku, Countdown and GSM8K. Each gives 1 for a right answer and 0 for any other."""

import ast
import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_EXPRESSION = re.compile(r"[0-9 ()+*/-]{1,100}")
_BOXED = "\\boxed{"
_NUMBER = re.compile(r"(?<![\d.])-?\d[\d,]{0,40}(?:\.\d{1,40})?", re.ASCII)
# The cells of each row, column and box of a 4 × 4 grid
SUDOKU_UNITS = [
    *([4 * row + column for column in range(4)] for row in range(4)),
    *([4 * row + column for row in range(4)] for column in range(4)),
    *([corner + offset for offset in (0, 1, 4, 5)] for corner in (0, 2, 8, 10)),
]


def sudoku(prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
    """The puzzle is the prompt's last run of 16 digits, with 0 for a blank. Any valid solution counts."""
    rewards = []
    for prompt, completion in zip(prompts, completions, strict=True):
        if not (puzzles := re.findall(r"[0-4]{16}", _text(prompt))):
            raise ValueError("the prompt holds no puzzle of 16 digits from 0 to 4")
        grid = re.sub(r"\s", "", _answer(completion))
        is_valid = len(grid) == 16 and all(
            {grid[cell] for cell in unit} == set("1234") for unit in SUDOKU_UNITS
        )
        rewards.append(
            float(
                is_valid
                and all(given in ("0", digit) for given, digit in zip(puzzles[-1], grid, strict=True))
            )
        )
    return rewards


def countdown(
    completions: Sequence[Any], numbers: Sequence[Any], target: Sequence[Any], **_: Any
) -> list[float]:
    """The answer reaches `target` with + - * / and brackets, and uses each of `numbers` once."""
    rewards = []
    for completion, allowed, wanted in zip(completions, numbers, target, strict=True):
        expression = _answer(completion).partition("=")[0].replace("×", "*").replace("÷", "/").strip()
        uses_all = (
            _integers(expression) == _integers(str(allowed)) if _EXPRESSION.fullmatch(expression) else False
        )
        rewards.append(float(uses_all and value_of(expression) == Fraction(str(wanted))))
    return rewards


def gsm8k(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """The final number equals that of `answer`. It is the one after ####, or in \\boxed{}, or else the last."""
    rewards = []
    for completion, solution in zip(completions, answer, strict=True):
        if (expected := _final_number(str(solution))) is None:
            raise ValueError("the record's answer holds no number")
        rewards.append(float(_final_number(_answer(completion)) == expected))
    return rewards


def value_of(expression: str) -> Fraction | None:
    """Return the exact value of arithmetic on integers, or None for any other text. The text is parsed, never run."""

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return Fraction(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError

    try:
        return value(ast.parse(expression, mode="eval").body) if _EXPRESSION.fullmatch(expression) else None
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None


def _text(content: Any) -> str:
    return content if isinstance(content, str) else content[-1]["content"]


def _answer(completion: Any) -> str:
    """Return what is in the last pair of answer tags, or else all of the completion."""
    return _text(completion).rpartition("<answer>")[2].partition("</answer>")[0].strip()


def _integers(text: str) -> list[int]:
    return sorted(map(int, re.findall(r"[0-9]+", text)))


def _final_number(text: str) -> Fraction | None:
    text = text.replace("{,}", "").replace("\\,", "")
    if text.rfind(_BOXED) > text.rfind("####"):
        boxed = text.rpartition(_BOXED)[2].partition("}")[0]
        numbers = [] if "frac" in boxed else _NUMBER.findall(boxed)[:1]
    elif marked := re.findall(rf"#### *\$?({_NUMBER.pattern})", text, re.ASCII):
        numbers = marked
    else:
        numbers = _NUMBER.findall(text)
    return Fraction(numbers[-1].replace(",", "")) if numbers else None

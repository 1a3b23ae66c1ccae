"""Write puzzles with checkable answers, for fine-tuning and for reinforcement learning.

  mdlm puzzles kind=sudoku output=sudoku/
  mdlm puzzles kind=countdown output=countdown/ count=50000

kind    sudoku (4 × 4, with 8 blanks and one solution) or countdown (three numbers up to 20)
output  a folder for train.jsonl, validation.jsonl and test.jsonl
count   training puzzles, as far as there are so many; the other two files get 500 each
seed    of the puzzles and the splits

No Sudoku solution, and no set of Countdown numbers, is in two of the files. mdlm.rewards has their reward functions.
"""

import itertools
import json
import logging
import random
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from mdlm.config.command import Config, run
from mdlm.config.instantiate import checked
from mdlm.core import outputs
from mdlm.errors import Count, Natural, UserError
from mdlm.rewards import SUDOKU_UNITS, value_of

log = logging.getLogger("mdlm.puzzles")

Record = dict[str, Any]
_HELD_OUT = 500


def sudoku_grids() -> list[str]:
    rows = ["".join(row) for row in itertools.permutations("1234")]
    halves = [top + bottom for top in rows for bottom in rows if not set(top[:2]) & set(bottom[:2])]
    grids = (top + bottom for top in halves for bottom in halves)
    return [grid for grid in grids if all(len({grid[cell] for cell in unit}) == 4 for unit in SUDOKU_UNITS)]


def sudoku_puzzles(solutions: list[str], draw: random.Random) -> Iterator[Record]:
    """A puzzle with a second solution is left out, since that one might belong to another split."""
    grids = sudoku_grids()
    differences = {
        solution: [
            {cell for cell in range(16) if grid[cell] != solution[cell]} for grid in grids if grid != solution
        ]
        for solution in solutions
    }
    for solution, given in _shuffled_pairs(solutions, list(itertools.combinations(range(16), 8)), draw):
        if not any(cells.isdisjoint(given) for cells in differences[solution]):
            puzzle = "".join(solution[cell] if cell in given else "0" for cell in range(16))
            yield {"prompt": puzzle, "completion": solution}


def countdown_puzzles(triples: list[tuple[int, ...]], draw: random.Random) -> Iterator[Record]:
    forms = [
        form.format(*(f"{{{place}}}" for place in order), *operators)
        for form in ("{0}{3}{1}{4}{2}", "({0}{3}{1}){4}{2}")
        for order in itertools.permutations(range(3))
        for operators in itertools.product("+-*/", repeat=2)
    ]
    asked = set()
    for triple, form in _shuffled_pairs(triples, forms, draw):
        value = value_of(expression := form.format(*triple))
        if value and value.denominator == 1 and 0 < value <= 100 and (triple, value) not in asked:
            asked.add((triple, value))
            numbers = draw.sample(triple, 3)
            prompt = f"Make {value} from {', '.join(map(str, numbers))}"
            yield {"prompt": prompt, "completion": expression, "numbers": numbers, "target": int(value)}


def _shuffled_pairs(firsts: list[Any], seconds: list[Any], draw: random.Random) -> Iterator[tuple[Any, Any]]:
    order = np.random.default_rng(draw.getrandbits(64)).permutation(len(firsts) * len(seconds))
    return ((firsts[number % len(firsts)], seconds[number // len(firsts)]) for number in order)


def write_puzzles(kind: Literal["sudoku", "countdown"], output: str, count: Count, seed: Natural) -> None:
    folder = outputs.writable_folder(output, "output")
    draw = random.Random(seed)
    make: Any = sudoku_puzzles if kind == "sudoku" else countdown_puzzles
    families: list[Any] = (
        sudoku_grids() if kind == "sudoku" else list(itertools.combinations(range(1, 21), 3))
    )
    draw.shuffle(families)
    tenth = len(families) // 10
    splits = {
        "test": (families[:tenth], _HELD_OUT),
        "validation": (families[tenth : 2 * tenth], _HELD_OUT),
        "train": (families[2 * tenth :], count),
    }
    texts = {
        folder / f"{name}.jsonl": "".join(
            f"{json.dumps(each)}\n" for each in itertools.islice(make(own, draw), most)
        )
        for name, (own, most) in splits.items()
    }
    for file, text in texts.items():
        if file.exists() and file.read_bytes() != text.encode():
            raise UserError(f"{file} exists, and holds something else. Name another output.")
    with outputs.writing(folder, "output"):
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in texts.items():
            outputs.write_whole(file, text)
            log.info(f"Wrote {len(text.splitlines()):,} puzzles to {file}")


def main(config: Config) -> None:
    write_puzzles(**checked(write_puzzles, config))


if __name__ == "__main__":
    run("puzzles", main, __doc__, literal=["output"])

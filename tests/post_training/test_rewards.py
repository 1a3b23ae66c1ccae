"""The shipped rewards, and the puzzles that they score."""

import csv
import json

import pytest

from mdlm import rewards
from mdlm.errors import UserError
from mdlm.puzzles import sudoku_grids, write_puzzles


def records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_sudoku_takes_any_valid_grid_that_keeps_the_givens():
    assert len(sudoku_grids()) == 288
    assert sum(rewards.sudoku(["0" * 16] * 288, sudoku_grids())) == 288
    puzzle = [{"role": "user", "content": "Solve 1200000000000000."}]
    answers = [
        "1234341221434321",
        "<answer>1243 3421\n2134 4312</answer>",
        "2134341212434321",
        "1234234134124123",
        "",
    ]
    assert rewards.sudoku([puzzle] * 5, answers) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("(3+9)/4", 1),
        ("I think <answer>(9 + 3) ÷ 4 = 3</answer>", 1),
        ("3", 0),
        ("9/3*4/4", 0),
        ("3+9-4", 0),
        ("9//4+3", 0),
        ("9**4**3", 0),
        ("(3+9)/4 if print(1) else 0", 0),
        ("(" * 90, 0),
        ("3" * 5000, 0),
    ],
)
def test_countdown_does_arithmetic_and_runs_nothing(answer, reward, capsys):
    assert rewards.countdown([answer], [[3, 4, 9]], [3]) == [reward]
    assert not capsys.readouterr().out


def test_gsm8k_compares_final_numbers():
    answers = [
        "So $1,200.",
        "\\boxed{1200} in 3 days",
        "#### 1200.0\nNext: 5",
        "1200 or 7",
        "-1200",
        "none",
        "9" * 5000,
    ]
    assert rewards.gsm8k(answers, ["6 * 200 = 1200\n#### 1,200"] * 7) == [1, 1, 1, 0, 0, 0, 0]
    answers = ["#### Step 2\n\\boxed{1{,}000}", "#### Step 2\nSo 1000", "\\boxed{\\frac{1000}{2}}"]
    assert rewards.gsm8k(answers, ["1000"] * 3) == [1, 1, 0]


def test_the_public_answers_score_1(shared_data):
    solutions = [each["answer"] for each in records(shared_data / "reasoning" / "gsm8k_test_200.jsonl")]
    assert sum(rewards.gsm8k(solutions, solutions)) == 200
    assert sum(rewards.gsm8k(solutions[1:], solutions[:-1])) < 10
    with (shared_data / "reasoning" / "sudoku_4x4_test.csv").open() as file:
        puzzles, grids = zip(*list(csv.reader(file))[1:], strict=True)
    assert sum(rewards.sudoku(puzzles, grids)) == 500


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sudoku", "countdown"])
def test_puzzles_are_solved_by_their_completions_and_the_splits_share_none(tmp_path, kind):
    write_puzzles(kind, str(tmp_path), count=500, seed=0)
    families = []
    for name in ("train", "validation", "test"):
        found = records(tmp_path / f"{name}.jsonl")
        columns = {key: [each[key] for each in found] for key in found[0]}
        scores = getattr(rewards, kind)(
            prompts=columns["prompt"], completions=columns["completion"], **columns
        )
        assert scores == [1] * 500
        families.append(
            {each["completion"] if kind == "sudoku" else frozenset(each["numbers"]) for each in found}
        )
    assert len(set.union(*families)) == sum(map(len, families))
    write_puzzles(kind, str(tmp_path), count=500, seed=0)  # the same files again
    with pytest.raises(UserError, match="holds something else"):
        write_puzzles(kind, str(tmp_path), count=500, seed=1)

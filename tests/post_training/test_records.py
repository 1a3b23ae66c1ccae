"""Prompts and preference pairs in each layout, against what fine-tuning makes of the same records."""

import functools
import json

import pytest

from mdlm.data import Files, load_tokenizer
from mdlm.data.prompt_source import open_prompts
from mdlm.data.prompts import read_pair, read_prompt
from mdlm.errors import UserError

BYTES = load_tokenizer("bytes")
ASKED = [{"role": "user", "content": "Why?"}]
CHAT_PROMPT = list(b"User:\nWhy?\n\nAssistant:\n")


def said(text):
    return [{"role": "assistant", "content": text}]


def opened(path, read, **keys):
    return open_prompts(Files(str(path), **keys), BYTES, True, functools.partial(read, text_is_chat=True))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No"},
        {"prompt": ASKED, "chosen": said("So."), "rejected": said("No")},
        {"chosen": ASKED + said("So."), "rejected": ASKED + said("No")},
        {
            "prompt": "Why?",
            "chosen": ASKED + said("So."),
            "rejected": ASKED + said("No"),
            "messages": ASKED + said("So."),
        },
        {"instruction": "Why?", "input": "", "output": "Other", "chosen": "So.", "rejected": "No"},
        {"prompt": bytes(CHAT_PROMPT).decode(), "chosen": "So.", "rejected": "No"},
        {"Question": "Why?", "Chosen": "So.", "Rejected": "No"},
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"from": "gpt", "value": "So."},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_every_layout_of_a_pair_gives_the_same_tokens(record):
    pair = read_pair(record, "", BYTES, text_is_chat=True)
    assert (pair.ids, pair.answers) == (CHAT_PROMPT, ([*b"So.", 256], [*b"No", 256]))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "It is", "chosen": " blue.", "rejected": " brown"},
        {"chosen": "It is blue.", "rejected": "It is brown"},
    ],
)
def test_a_pair_of_plain_text_stays_plain_for_a_model_of_plain_text(record):
    pair = read_pair(record, "", BYTES, text_is_chat=False)
    assert (pair.ids, pair.answers) == (list(b"It is"), ([*b" blue.", 256], [*b" brown", 256]))


def test_a_prompt_goes_through_the_template_once_or_not_at_all():
    for record in [
        {"prompt": "Why?"},
        {"prompt": ASKED},
        {"prompt": bytes(CHAT_PROMPT).decode()},
        {"question": "Why?", "answer": "So."},
        {"messages": ASKED + said("So.")},
        {"instruction": "Why?", "output": "So."},
    ]:
        assert read_prompt(record, "", BYTES, text_is_chat=True).ids == CHAT_PROMPT
    for record in (
        {"instruction": "Why?", "input": "A"},
        {"question": "Why?", "context": "A", "answer": "So."},
    ):
        assert read_prompt(record, "", BYTES, text_is_chat=False).ids == list(b"Why?\nA")
    implicit = read_pair(
        {"chosen": "Human: Hi AI: a", "rejected": "Human: Hi AI: b"}, "", BYTES, text_is_chat=True
    )
    assert implicit.ids == list(b"Human: Hi AI:")
    plain = read_prompt({"prompt": "Why?", "input": 3, "level": 2}, "", BYTES, text_is_chat=False)
    assert (plain.ids, plain.given, plain.columns) == (list(b"Why?"), "Why?", {"input": 3, "level": 2})


def test_a_header_as_typed_gives_a_reward_its_columns(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("Prompt ,answer ,\nOne?,007,\nTwo?,2,\n")
    assert opened(path, read_prompt)[1][0].columns == {"answer": "007"}


def test_a_held_out_prompt_is_never_trained_on(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": str(n % 20)}) for n in range(50)))
    corpus, training, validation = opened(tmp_path / "a.jsonl", read_prompt)
    assert [each.given for each in validation] == ["18", "19"]
    assert {each.given for each in training} == set(map(str, range(18)))
    assert "2 records whose prompt is also held out" in corpus.describe()


@pytest.mark.parametrize(
    ("read", "record", "message"),
    [
        (read_prompt, {"puzzle": "1"}, "has no prompt, only puzzle"),
        (read_prompt, {"prompt": 7}, "neither text nor"),
        (read_pair, {"prompt": "a", "chosen": "b"}, "no rejected answer"),
        (read_pair, {"chosen": ASKED + said("a"), "rejected": ASKED * 2 + said("b")}, "differ before"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(tmp_path, read, record, message):
    (tmp_path / "a.jsonl").write_text("\n" + json.dumps(record))
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        opened(tmp_path / "a.jsonl", read)


@pytest.mark.slow
def test_the_public_files_are_read_whole(shared_data):
    corpus, *parts = opened(shared_data / "preference" / "alpaca_pairs.json", read_pair)
    assert "4 pairs whose two answers are the same" in corpus.describe()
    assert 590 <= sum(map(len, parts)) <= 596
    assert sum(map(len, opened(shared_data / "preference" / "sharegpt_pairs.json", read_pair)[1:])) == 60
    _, puzzles, _ = opened(
        shared_data / "reasoning" / "sudoku_4x4_test.csv", read_prompt, columns={"prompt": "Puzzle"}
    )
    assert {len(each.given) for each in puzzles} == {16}

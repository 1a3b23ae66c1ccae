import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mdlm.data import Files, load_tokenizer
from mdlm.data.prepare import prepare
from mdlm.errors import UserError

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 256


def turns(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [
        dict(zip(keys, (roles[index % 2], content), strict=True)) for index, content in enumerate(contents)
    ]


@pytest.fixture
def rows_of(write):
    def rows_of(records, seq_len=64, tokenizer=None, **keys):
        source = Files(str(write("chat.jsonl", records)), **keys).open_whole(tokenizer).validation
        return source.ordered(np.arange(source.count(seq_len)), seq_len)

    return rows_of


def examples(record):
    """Under the template of a tokenizer that has none, with $ for the end token."""
    found = load_tokenizer("bytes").template.examples(record)
    return [
        (each.prompt.replace("<|endoftext|>", "$"), each.answer.split("<|endoftext|>")[0]) for each in found
    ]


def records_in(path):
    text = path.read_text(encoding="utf-8")
    return (
        json.loads(text)
        if path.suffix == ".json"
        else [json.loads(line) for line in text.split("\n") if line]
    )


@pytest.mark.parametrize("name", ["messages.jsonl", "sharegpt.json", "alpaca.json", "self_instruct.jsonl"])
@pytest.mark.slow
def test_public_chat_gives_its_published_values(shared_data, hub_tokenizer, name):
    row = re.search(rf"\| `{name}` \| (\d.*) \|", (shared_data / "chat/SOURCE.md").read_text())[1]
    records, answers, multi_turn, tokens, longest = map(int, re.findall(r"\d+", row.replace(",", ""))[:5])
    tokenizer = hub_tokenizer(SMOLLM)
    found = [
        list(tokenizer.template.examples(record | {"label": True}))
        for record in records_in(shared_data / "chat" / name)
    ]
    assert (len(found), sum(map(len, found)), sum(len(each) > 1 for each in found)) == (
        records,
        answers,
        multi_turn,
    )
    lengths = [len(ids) for ids, _ in tokenizer.encode_chats([each[-1] for each in found])]
    assert (sum(lengths), max(lengths)) == (tokens, longest)


@pytest.mark.slow
def test_public_tool_calls_bad_answers_and_preference_pairs(shared_data):
    def answers(name):
        return [[answer for _, answer in examples(record)] for record in records_in(shared_data / name)]

    with_tools = sum(answers("chat/sharegpt_tools.json"), [])  # noqa: RUF017
    assert (len(with_tools), sum(answer.startswith("<tool_call>") for answer in with_tools)) == (111 + 28, 28)
    assert answers("chat/messages.jsonl").count([""]) == 122
    for name in "preference/alpaca_pairs.json", "preference/sharegpt_pairs.json":
        chosen = [record["chosen"] for record in records_in(shared_data / name)]
        assert answers(name) == [[each["value"] if isinstance(each, dict) else each] for each in chosen]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("Add\n1 2", "3"), "id": 7, "text": "ignored"},
        {"Messages": turns("Add\n1 2", "3", keys=("Role", "Content"), roles=("User", "ASSISTANT"))},
        {"messages": turns([{"type": "text", "text": "Add\n1 2"}], "3")},
        {"conversations": turns("Add\n1 2", "3", keys=("from", "value"), roles=("human", "gpt"))},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add\n1 2", "input": None, "output": 3},
        {"instruction": "Add", "context": "1 2", "response": "3"},
        {"instruction": "Add", "instances": [{"input": "1 2", "output": "3"}]},
        {"prompt": "Add\n1 2", "completion": "3"},
        {"prompt": turns("Add\n1 2"), "completion": [{"role": "assistant", "content": "3"}]},
        {"question": "Add\n1 2", "answer": "3"},
        {"instruction": "Add", "question": "1 2", "answer": "3"},
        {"input": "Add\n1 2", "output": "3"},
        {"messages": json.dumps(turns("Add\n1 2", "3"))},
        {"prompt": "Add\n1 2", "chosen": turns("Add\n1 2", "3"), "rejected": turns("Add\n1 2", "4")},
        {"messages": turns("Add\n1 2"), "chosen": "3", "rejected": "4"},
    ],
)
def test_every_layout_gives_the_same_row(rows_of, record):
    rows = rows_of([{}, record], seq_len=32, answer_tail=3, vary_tail=False)
    prompt = list(b"User:\nAdd\n1 2\n\nAssistant:\n")
    assert rows.tokens.tolist() == [[*prompt, *b"3", END, END, END, END, END]]
    assert rows.loss_mask.tolist() == [[False] * 26 + [True] * 5 + [False]]
    assert rows.eos_padding.tolist() == [[False] * 28 + [True] * 3 + [False]]
    assert rows.segments.tolist() == [[0] * 31 + [1]]
    assert load_tokenizer("bytes").chat_prompt(turns("Add\n1 2")) == prompt


def test_each_answer_follows_the_turns_before_it_and_none_after():
    first = "System:\nS\n\nUser:\na\n\nAssistant:\n"
    record = {"system": "S", "history": [["a", "b"]], "instruction": "c", "output": "d"}
    assert examples(record) == [(first, "b"), (f"{first}b$\n\nUser:\nc\n\nAssistant:\n", "d")]


def test_every_spelling_of_a_tool_call_gives_the_same_examples():
    tool, call = {"name": "tide", "parameters": {}}, {"name": "tide", "arguments": {"port": "Brest"}}
    as_string = {"id": "c", "type": "function", "function": call | {"arguments": '{"port": "Brest"}'}}
    spellings = [
        ({"role": "assistant", "content": None, "tool_calls": [as_string]}, "tool"),
        ({"role": "assistant", "function_call": call}, "ipython"),
        ({"from": "function_call", "value": json.dumps(call)}, "observation"),
    ]
    for turn, role in spellings:
        messages = [*turns("When?"), turn, *turns("14:05", "At two.", roles=(role, "assistant"))]
        (asked, called), (told, answer) = examples({"messages": messages, "tools": json.dumps([tool])})
        assert asked.startswith(f"Tools:\n{json.dumps([{'type': 'function', 'function': tool}])}")
        assert (called, answer) == (f"<tool_call>{json.dumps(call)}</tool_call>", "At two.")
        assert told.endswith("Tool:\n14:05\n\nAssistant:\n")


KEYS = """system instruction prompt question query input context output response completion answer solution chosen
    rejected choices id""".split()  # noqa: SIM905


@given(st.sets(st.sampled_from(KEYS)), st.sampled_from([{"prompt", "output"}, {"question", "answer"}]))
def test_each_key_of_a_record_is_trained_on_once_or_reported(more, keys):
    record = {key: f"<{key}>" for key in sorted(keys | more)}
    (example,) = load_tokenizer("bytes").template.examples(record)
    for key, value in record.items():
        assert example.text.count(value) + example.notes.count(f"the key '{key}', which is not read") == 1
    assert "<rejected>" not in example.text


def test_chat_in_parquet(rows_of, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records = [{"messages": turns("a", "b"), "source": "x"}, {"messages": turns("c", "d"), "source": "y"}]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "chat.parquet")
    rows = Files(str(tmp_path / "chat.parquet")).open_whole().validation.ordered(np.arange(2), 64)
    assert np.array_equal(rows.tokens, rows_of(records).tokens)


def test_special_tokens_in_a_message_stay_text(rows_of):
    rows = rows_of([{"messages": turns("<|endoftext|>", "a<|endoftext|>")}], answer_tail=0)
    assert rows.tokens[rows.segments == 0].tolist().count(END) == 1
    assert rows.tokens[rows.loss_mask].tolist() == [*b"a<|endoftext|>", END]


def test_a_row_does_not_depend_on_its_neighbours_or_length(rows_of):
    short = {"messages": turns("Hi", "Yo")}
    alone, beside = rows_of([short], 256), rows_of([short, {"messages": turns("Hi", "long " * 40)}], 512)
    assert alone.tokens[alone.loss_mask].tolist() == beside.tokens[0, beside.loss_mask[0]].tolist()
    tails = rows_of([short] * 999, 256).eos_padding.sum(axis=1)
    assert (tails.min(), tails.mean()) == (0, pytest.approx(15, abs=2))
    assert 120 < tails.max() <= 128
    long = rows_of([{"messages": turns("Hi", "a" * 199)}] * 300, 512).eos_padding.sum(axis=1)
    assert long.mean() == pytest.approx(100, abs=10)
    assert alone.loss_mask.sum() == 2 + 1 + tails[0]


def test_cut_and_lost_answers_are_counted_and_lost_ones_never_drawn(write, stream_of):
    fits, cut, lost = turns("a", "b"), turns("a", "b" * 50), turns("a" * 50, "b")
    records = [{"messages": messages} for messages in [fits] * 5 + [cut] * 3 + [lost] * 2 + [turns("a")]]
    corpus = Files(
        str(write("chat.jsonl", records)), val_path=str(write("more.jsonl", [{"messages": turns("c", "d")}]))
    ).open()
    assert "1 record with no answer" in corpus.describe()
    stream = stream_of(corpus, steps=None, epochs=3, batch_size=4, seq_len=32)
    assert stream.steps == 6 and "3 of 10 answers are cut and 2 are left out" in stream.describe()
    drawn = np.concatenate([stream.rows(step, range(4)).tokens for step in range(1, 7)])
    for epoch in drawn.reshape(3, 8, 32):
        assert sorted(np.sum(epoch == ord("b"), axis=1)) == [1] * 5 + [12] * 3
    with pytest.raises(UserError, match=r"shortest prompt has 20\. Raise trainer\.seq_len"):
        stream_of(corpus, seq_len=16)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": turns("a", "b", roles=("user", "narrator"))}, "the role 'narrator'"),
        ({"messages": turns([{"type": "image_url"}], "b")}, "only text"),
        ({"messages": "hello"}, "must be a list"),
        ({"messages": turns("a", "b", keys=("role", "body"))}, "no content"),
        ({"text": "plain"}, "no chat layout"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
        ({"messages": turns("a", "b"), "chosen": "c"}, "has another one"),
        ({"messages": turns("S", "a", roles=("system", "user")), "system": "T"}, "another system prompt"),
        ({"messages": [*turns("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "only 0 and 1"),
        ({"messages": [*turns("a"), {"from": "function_call", "value": "f(1)"}]}, "must be an object"),
        ({"messages": turns("a", "\ud800")}, "half a character"),
        ({"messages": turns("a", "b" * 2**21)}, "2,097,152"),
        ({"messages": turns("a", "b"), "documents": json.loads("[" * 99 + "]" * 99)}, "64 levels"),
        ({"messages": turns(*"ab" * 1001)}, "the limit is 2,000"),
    ],
)
def test_a_broken_record_is_refused_with_its_line(rows_of, record, cause):
    with pytest.raises(UserError, match=f"chat.jsonl, line 2: .*{cause}"):
        rows_of([{"messages": turns("a", "b")}, record])


def test_a_broken_first_record_does_not_hide_that_the_file_is_chat(rows_of):
    with pytest.raises(UserError, match=r"line 1: .*no chat layout"):
        rows_of([{"output": "b"}, {"instruction": "a", "output": "b"}])


def test_what_is_marked_as_bad_is_not_trained_on_and_all_that_is_left_out_is_counted(write, tmp_path):
    spared = [*turns("a"), {"role": "assistant", "content": "bad", "weight": 0}, *turns("c", "good", "and?")]
    records = [{"messages": turns("a", "bad"), "label": label} for label in (False, 0, "False")]
    records += [{"messages": spared}, {"messages": turns("b", "good"), "label": True, "id": 1}]
    path = write("chat.jsonl", records)
    printed = prepare(str(path), str(tmp_path / "out"), "bytes").describe()
    for name in path, tmp_path / "out":
        corpus = Files(str(name), answer_tail=0).open_whole()
        rows = corpus.validation.ordered(np.arange(corpus.validation.count(64)), 64)
        assert rows.tokens[rows.loss_mask].tolist() == [*b"good", END] * 2
        for text in printed, corpus.describe():
            assert re.findall(r"(\d) records? with (\w+ \w+)", text) == [
                ("3", "label false"),
                ("1", "an answer"),
                ("1", "a last"),
                ("1", "the key"),
                ("3", "no answer"),
            ]


@pytest.mark.parametrize("question", [{"instruction": None}, {"instruction": " "}, {}])
def test_a_lost_question_is_reported(question):
    (example,) = load_tokenizer("bytes").template.examples({"input": "", "output": "Yes"} | question)
    assert [note[:24] for note in example.notes] == ["a question that is empty"]

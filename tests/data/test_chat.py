import json
import re

import numpy as np
import pytest

from mdlm.data import Files, load_tokenizer
from mdlm.data.documents import Reader
from mdlm.data.preparation import prepare, summary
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


@pytest.mark.parametrize("name", ["messages.jsonl", "sharegpt.json", "alpaca.json", "self_instruct.jsonl"])
def test_public_chat_gives_its_published_values(shared_data, hub_tokenizer, stream_of, name):
    row = re.search(rf"\| `{name}` \| (\d.*) \|", (shared_data / "chat/SOURCE.md").read_text())[1]
    records, answers, multi_turn, tokens, longest, *first = map(int, re.findall(r"\d+", row.replace(",", "")))
    files, tokenizer = Files(str(shared_data / "chat" / name), answer_tail=0), hub_tokenizer(SMOLLM)
    source = files.open_whole(tokenizer).validation
    assert (source.count(2048), source.tokens) == (records, tokens)
    rows = source.ordered(np.arange(records), 2048)
    ends = (rows.maskable & (rows.tokens == 2)).sum(axis=1)
    assert (ends.sum(), np.sum(ends > 1)) == (answers, multi_turn)
    assert (rows.segments == 0).sum(
        axis=1
    ).max() + 1 == longest  # a row drops the line end after the last turn
    assert np.all(rows.tokens[:, :8] == [1, 9690, 198, 2683, 359, 253, 5356, 5646])
    assert rows.tokens[0, 24 : 24 + len(first)].tolist() == first
    assert stream_of(files.open(tokenizer), seq_len=128).rows(1, range(4)).maskable.any(axis=1).all()


def test_tool_calls_are_trained_and_their_results_are_not(shared_data):
    template = load_tokenizer("bytes").template
    chats = list(Reader().chats(shared_data / "chat/sharegpt_tools.json", template))
    assert (len(chats), sum(len(chat.answers) for chat in chats)) == (40, 111 + 28)
    assert sum(chat.text.count("\n\nTool:\n") for chat in chats) == 28


def test_ids_are_those_of_transformers(shared_data, hub_tokenizer, rows_of):
    ours = hub_tokenizer(SMOLLM)
    # AutoTokenizer rebuilds this tokenizer as GPT-2's, without the rule for digits in its tokenizer.json.
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(SMOLLM)
    records = [json.loads(line) for line in (shared_data / "chat/messages.jsonl").open(encoding="utf-8")][:60]
    records.append({"messages": [{"role": "system", "content": "Be brief."}, *turns("Hi", "  Hi \n")]})
    rows = rows_of(records, 2048, ours, answer_tail=0)
    for record, tokens, maskable, segments in zip(
        records, rows.tokens, rows.maskable, rows.segments, strict=True
    ):
        messages = record["messages"]
        assert tokens[segments == 0].tolist() == theirs.apply_chat_template(messages, return_dict=False)[:-1]
        answers = [message["content"].strip() for message in messages if message["role"] == "assistant"]
        assert [part.strip() for part in theirs.decode(tokens[maskable]).split("<|im_end|>")] == [
            *answers,
            "",
        ]
        prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        assert ours.chat_prompt(messages[:-1]) == prompt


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
    ],
)
def test_every_layout_gives_the_same_row(rows_of, record):
    rows = rows_of([{}, record], seq_len=32, answer_tail=3, vary_tail=False)
    prompt = list(b"User:\nAdd\n1 2\n\nAssistant:\n")
    assert rows.tokens.tolist() == [[*prompt, *b"3", END, END, END, END, END]]
    assert rows.maskable.tolist() == [[False] * 26 + [True] * 5 + [False]]
    assert rows.tail.tolist() == [[False] * 28 + [True] * 3 + [False]]
    assert rows.segments.tolist() == [[0] * 31 + [1]]
    assert load_tokenizer("bytes").chat_prompt(turns("Add\n1 2")) == prompt


def test_system_and_history(rows_of):
    rows = rows_of(
        [{"system": "S", "history": [["a", "b"]], "instruction": "c", "output": "d"}], answer_tail=0
    )
    text = load_tokenizer("bytes").decode(rows.tokens[rows.segments == 0]).replace("<|endoftext|>", "$")
    assert text == "System:\nS\n\nUser:\na\n\nAssistant:\nb$\n\nUser:\nc\n\nAssistant:\nd$"
    assert rows.tokens[rows.maskable].tolist() == [*b"b", END, *b"d", END]


def test_chat_in_parquet(rows_of, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records = [{"messages": turns("a", "b"), "source": "x"}, {"messages": turns("c", "d"), "source": "y"}]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "chat.parquet")
    rows = Files(str(tmp_path / "chat.parquet")).open_whole().validation.ordered(np.arange(2), 64)
    assert np.array_equal(rows.tokens, rows_of(records).tokens)


def test_special_tokens_in_a_message_stay_text(rows_of):
    rows = rows_of([{"messages": turns("<|endoftext|>", "a<|endoftext|>")}], answer_tail=0)
    assert rows.tokens[rows.segments == 0].tolist().count(END) == 1
    assert rows.tokens[rows.maskable].tolist() == [*b"a<|endoftext|>", END]


def test_a_row_does_not_depend_on_its_neighbours_or_length(rows_of):
    short = {"messages": turns("Hi", "Yo")}
    alone, beside = rows_of([short], 256), rows_of([short, {"messages": turns("Hi", "long " * 40)}], 512)
    assert alone.tokens[alone.maskable].tolist() == beside.tokens[0, beside.maskable[0]].tolist()
    tails = rows_of([short] * 999, 256).tail.sum(axis=1)
    assert (tails.min(), tails.max(), round(tails.mean(), -1)) == (0, 128, 60)
    assert alone.maskable.sum() == 2 + 1 + tails[0]


def test_cut_and_lost_answers_are_counted_and_lost_ones_never_drawn(write, stream_of):
    fits, cut, lost = turns("a", "b"), turns("a", "b" * 50), turns("a" * 50, "b")
    records = [{"messages": messages} for messages in [fits] * 5 + [cut] * 3 + [lost] * 2 + [turns("a")]]
    corpus = Files(str(write("chat.jsonl", records)), val_path=str(write("more.jsonl", records[:1]))).open()
    assert "1 record with no answer" in corpus.describe()
    stream = stream_of(corpus, steps=None, epochs=3, batch_size=4, seq_len=32)
    assert stream.steps == 6 and "3 of 10 records are cut and 2 lose their answer" in stream.describe()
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
    ],
)
def test_a_broken_record_is_refused_with_its_line(rows_of, record, cause):
    with pytest.raises(UserError, match=f"chat.jsonl, line 2: .*{cause}"):
        rows_of([{"messages": turns("a", "b")}, record])


def test_a_broken_first_record_does_not_hide_that_the_file_is_chat(rows_of):
    with pytest.raises(UserError, match=r"line 1: .*no chat layout"):
        rows_of([{"output": "b"}, {"instruction": "a", "output": "b"}])


def test_keys_that_would_change_what_is_trained_are_reported(write, tmp_path):
    spared = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0}]
    extras = [{"label": False}] * 3 + [{"label": True, "tools": "[]"}, {"label": 0}, {"messages": spared}]
    extras += [{"tools": [{"name": "f"}]}, {"Functions": '[{"name": "f"}]'}]
    path = write("chat.jsonl", [{"messages": turns("a", "b")} | extra for extra in extras])
    printed = summary(prepare(str(path), str(tmp_path / "out"), "bytes"))
    for text in printed, Files(str(path)).open().describe(), Files(str(tmp_path / "out")).open().describe():
        found = re.findall(r"In sft: (\d) records? with (\w+ \w+)", text)
        assert found == [("3", "label false"), ("1", "a turn"), ("2", "definitions of")]

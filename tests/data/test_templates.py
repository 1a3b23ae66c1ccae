"""Every chat template that trl ships, against transformers' own rendering."""

import datetime
import functools
import importlib.util
import re
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mdlm.data import Tokenizer
from mdlm.errors import UserError

TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else Path()
OF_IMAGES = ("idefics", "llava", "smolvlm.", "smolvlm_training")  # these take no plain strings
TEMPLATES = [file for file in sorted(FOLDER.glob("*.jinja")) if not file.name.startswith(OF_IMAGES)]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRL, reason="trl is not installed")]

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
PORT = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "where"}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tidetable", "parameters": PORT}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, ANSWER = said("user", "Question one"), said("assistant", "Answer one")
RECORDS = {
    "plain": {"messages": [ASK, ANSWER]},
    "turns": {"messages": [ASK, ANSWER, said("user", "Question two"), said("assistant", "Answer two")]},
    "system": {"messages": [said("system", "Stay brief"), ASK, ANSWER]},
    "reasoning": {"messages": [ASK, ANSWER | {"reasoning_content": "Pondering"}]},
    "think": {"messages": [ASK, said("assistant", "<think>\nPondering\n</think>\n\nAnswer one")]},
    "tools": {
        "tools": TOOLS,
        "messages": [
            ASK,
            said("assistant", "", tool_calls=[CALL]),
            said("tool", "Fourteen", name="tide", tool_call_id="call00001"),
            ANSWER,
        ],
    },
}
WORDS = "Question one|Question two|Answer one|Answer two|Stay brief|Pondering|Tidetable|Brest|Fourteen"


@pytest.fixture(scope="module", autouse=True)
def the_fixed_date():
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2025, 1, 1)
        yield


@functools.cache
def small_bpe():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*WORDS.split("|"), "\n\n"], trainer)
    return backend.to_str()


@functools.cache
def both(name):
    """Ours and transformers', over a small BPE in which the template's markup is special."""
    source = (FOLDER / name).read_text(encoding="utf-8")
    backend = tokenizers.Tokenizer.from_str(small_bpe())
    markup = re.findall(r"<[|｜]\w[\w▁]*[|｜]>|<\w+_of_\w+>|<\|turn>|<turn\|>", source)
    backend.add_special_tokens([*NAMED.values(), *sorted(set(markup))])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **NAMED)
    return Tokenizer(name, tokenizers.Tokenizer.from_str(backend.to_str()), NAMED, source), theirs


def check_against_transformers(ours, theirs, record):
    messages, tools = record["messages"], record.get("tools")
    targets = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    encoded = ours.encode_chats(list(ours.template.examples(record)))
    for target, (ids, scored) in zip(targets, encoded, strict=True):
        options = {"tools": tools, "return_dict": False}
        prompt = theirs.apply_chat_template(messages[:target], add_generation_prompt=True, **options)
        whole = theirs.apply_chat_template(messages[: target + 1], **options)
        assert ids[: len(prompt)].tolist() == prompt == ours.chat_prompt(messages[:target], tools=tools)
        assert scored.argmax() == len(prompt)
        if whole[: len(prompt)] == prompt:
            assert ids.tolist() == whole
        elif ours.decode(whole).startswith(ours.decode(prompt)):
            assert ours.decode(ids) == ours.decode(whole)
        else:
            assert ours.decode(whole).endswith(ours.decode(ids[len(prompt) :]))
        answer = ours.decode(ids[scored])
        assert not set(ids[scored][:-1].tolist()) & set(ours.stop_ids)
        assert sorted(re.findall(WORDS, answer)) == sorted(re.findall(WORDS, str(messages[target])))
        assert set(re.findall(WORDS, str([tools, messages[:target]]))) <= set(
            re.findall(WORDS, ours.decode(prompt))
        )
        if messages[target] == ANSWER and not tools:
            until_stop = [id for id in ids[scored] if id not in ours.stop_ids]
            assert ours.reply(ours.decode(until_stop)) == "Answer one"


def transformers_honours(theirs, record):
    """Whether each answer renders with all its words, after its generation prompt."""
    messages, options = record["messages"], {"tools": record.get("tools"), "tokenize": False}
    for end in (number + 1 for number, message in enumerate(messages) if message["role"] == "assistant"):
        try:
            prompt = theirs.apply_chat_template(messages[: end - 1], add_generation_prompt=True, **options)
            whole = theirs.apply_chat_template(messages[:end], **options)
        except Exception:
            return False
        words = re.findall(WORDS, str([record.get("tools"), messages[:end]]))
        if not whole.startswith(prompt) or not all(word in whole for word in words):
            return False
    return True


@pytest.mark.parametrize("name", [file.name for file in TEMPLATES])
def test_a_record_gives_the_tokens_of_transformers_with_nothing_dropped_or_is_refused(name):
    ours, theirs = both(name)
    for kind, record in RECORDS.items():
        try:
            check_against_transformers(ours, theirs, record)
        except UserError:
            assert kind not in ("plain", "turns")
            assert not transformers_honours(theirs, record), kind


@pytest.fixture(scope="module")
def families():
    return [both(f"{name}.jinja") for name in ("qwen3", "qwen3_5_think", "llama3_1", "mistral", "gemma4_v7")]


@given(
    st.lists(st.text('ab \n"\\{}é世', max_size=6).map(lambda text: f"{text}x{text}"), min_size=6, max_size=6)
)
def test_any_text_gives_the_tokens_of_transformers(families, texts):
    messages = [said(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]
    for ours, theirs in families:
        check_against_transformers(ours, theirs, {"messages": messages})


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen3", "<think>\n\n</think>\n\nAnswer one<|im_end|>"),
        ("qwen3_5_think", "\n</think>\n\nAnswer one<|im_end|>"),
        ("nemotron_3_nano", "</think>Answer one<|im_end|>"),
        ("glm4_7", "</think>Answer one"),
        ("gemma4_v7", "Answer one<turn|>"),
        ("gptoss", "<|channel|>final<|message|>Answer one<|return|>"),
        ("llama3_1_v2", "Answer one<|eot_id|>"),
        ("phi3", "Answer one<|end|>"),
    ],
)
def test_what_is_scored_runs_from_the_generation_prompt_to_the_end_of_the_turn(name, answer):
    ours, _ = both(f"{name}.jinja")
    ((ids, scored),) = ours.encode_chats(list(ours.template.examples(RECORDS["plain"])))
    assert ours.decode(ids[scored]) == answer


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("smollm2", "tools", "drops a tool call"),
        ("llama3", "reasoning", "drops the answer's reasoning"),
        ("deepseek_r1_distill_v2", "think", "drops or rewrites 'Pondering'"),
        ("qwen3_5_nothink", "reasoning", "leaves no room"),
        ("gemma", "system", "System role not supported"),
        ("idefics3", "plain", "drops the text of a turn"),
    ],
)
def test_a_refusal_names_what_the_template_cannot_honour(name, kind, message):
    with pytest.raises(UserError, match=message):
        list(both(f"{name}.jinja")[0].template.examples(RECORDS[kind]))


@pytest.mark.parametrize(
    ("name", "note"), [("smollm2", "adds: 'You are a helpful AI"), ("qwen3", "begins with '<think>")]
)
def test_what_a_template_adds_is_reported_once_a_record(name, note):
    first, second = both(f"{name}.jinja")[0].template.examples(RECORDS["turns"])
    assert (len(first.notes), second.notes) == (1, ())
    assert note in first.notes[0]


def test_arguments_are_a_string_for_a_template_that_takes_no_object():
    first, _ = both("deepseekv3_v2.jinja")[0].template.examples({"messages": RECORDS["tools"]["messages"]})
    assert '{"port": "Brest"}' in first.answer

"""Chat templates, as transformers renders them: from a record to the prompts and answers to train on."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

import tokenizers

from mdlm.data.chat import Message, check_unicode, conversations, read_messages
from mdlm.errors import UserError

CHAT_VERSION = 2  # of the rules that turn records into tokens
_LONGEST = 2**21  # characters
_DEEPEST = 64

PLAIN_TEMPLATE = (
    "{{ 'Tools:\\n' + tools | tojson + '\\n\\n' if tools }}"
    "{% for message in messages %}{{ message.role | capitalize }}:{{ '\\n' }}"
    "{{ '<think>' + message.reasoning_content + '</think>' if message.reasoning_content }}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)

# Marks pass through a template inside the messages. They are letters and digits, which no filter changes.
QUOTE = "q7x3mdlmquote"  # stands before a special token that a message spells out, and that is to stay text
_MARK = "q7x3mdlm{}x"
_QUESTION: Message = {"role": "user", "content": _MARK.format("question")}
_ANSWER: Message = {"role": "assistant", "content": _MARK.format("answer")}
_THINK = re.compile("</?think>")
_WRITTEN_BY_MODELS = re.compile("(?i)think|reason|tool_call")  # these special tokens are never quoted
# Some templates print today's date. A fixed one keeps a run's tokens the same when it resumes on another day.
_TODAY = date(2025, 1, 1)
_ASKS_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OTHER_TEMPLATE = "or put another template in chat_template.jinja, in a copy of the tokenizer's folder"


@dataclass(frozen=True)
class Example:
    """One answer, after the prompt with which it will be asked for. A record that has none leaves both empty."""

    prompt: str = ""
    answer: str = ""
    notes: tuple[str, ...] = ()  # what was left out or added, each in words that follow "5 records with"

    @property
    def text(self) -> str:
        return self.prompt + self.answer


class ChatTemplate:
    def __init__(
        self, source: str | Mapping[str, str], variables: Mapping[str, str], special_tokens: Sequence[str]
    ) -> None:
        """Take one template, or several by name. `variables` holds `eos_token` and the like."""
        sources = {"default": source} if isinstance(source, str) else source
        fix_date = functools.partial(_ASKS_DATE.sub, lambda match: repr(_TODAY.strftime(match[2])))
        self._sources = {name: fix_date(text) for name, text in sources.items()}
        self._words = set(re.findall(r"\w+", " ".join(sources.values())))
        self._variables = dict(variables)
        quoted = [token for token in special_tokens if not _WRITTEN_BY_MODELS.search(token)]
        self.special = re.compile("|".join(map(re.escape, sorted(quoted, key=len, reverse=True))) or "(?!)")
        self._check_shape = functools.lru_cache(maxsize=1024)(self._check_shape)  # type: ignore[method-assign]

    def examples(self, record: Any) -> Iterator[Example]:
        """Yield an example for each answer of the record. What the template would drop is refused."""
        for conversation in conversations(record):
            _check_content([conversation.messages, conversation.variables])
            messages = self._adapted(conversation.messages)
            variables = self._quoted(conversation.variables)
            notes = [*conversation.notes, *self._unread_keys(messages, variables)]
            told: set[str] = set()  # a note counts once a record
            if not conversation.targets:
                yield Example(notes=conversation.notes)
            for target in conversation.targets:
                notes += self._check_shape(json.dumps(_shape(messages[: target + 1], variables), default=str))
                prompt, answer = self._split(messages[: target + 1], variables)
                _check_whole(messages[target], answer)
                yield Example(prompt, answer, tuple(note for note in notes if note not in told))
                told.update(notes)

    def prompt(self, turns: Any, **variables: Any) -> str:
        """Return the conversation so far, up to where the assistant's answer begins."""
        _check_content([turns, variables])
        messages = self._adapted(read_messages(turns))
        self._check_shape(json.dumps(_shape([*messages, _ANSWER], variables), default=str))
        return self._render(messages, self._quoted(variables), generation_prompt=True)

    def is_prompt(self, text: str) -> bool:
        """Say whether `text` begins as this template's conversations do, and has an assistant's turn."""
        return any(text.startswith(start) and end in text for start, end in self._signs)

    def frame(self, **answer: Any) -> tuple[str, str]:
        """Return what the model must write before and after the content of an answer."""
        before, _, after = self._split([_QUESTION, _ANSWER | answer], {})[1].partition(_ANSWER["content"])
        return before, after

    @functools.cached_property
    def _signs(self) -> list[tuple[str, str]]:
        """Return how a conversation starts and how its generation prompt does, with a system turn and without."""
        signs = []
        for messages in [_QUESTION], [_QUESTION | {"role": "system"}, _QUESTION]:
            with suppress(UserError, ValueError):  # some take no system turn
                first, *_, last = self._render(messages, {}, True).split(_QUESTION["content"])
                signs.append((first[:16], last.strip()[:16]))
        return [sign for sign in signs if any(sign)]

    def _split(self, messages: list[Message], variables: Mapping[str, Any]) -> tuple[str, str]:
        """Return the generation prompt for the last message, and the text that must follow it."""
        *history, last = messages
        prompt = self._render(history, variables, True)
        whole = self._render(messages, variables, False)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The two differ where a template opens or closes a think block in its generation prompt alone, or shows
        # the history differently once it is answered. The model will get the prompt, so that one counts.
        mark = _MARK.format("end")
        marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + mark}]
        asked = self._render(marked, variables, True).rpartition(mark)[2]
        answered = self._render([*marked, last], variables, False).rpartition(mark)[2]
        shared = os.path.commonprefix([asked, answered])  # noqa: RUF071
        if shared != asked:
            if "reasoning_content" in last or _THINK.search(last["content"]):
                raise UserError(
                    "its answer has reasoning, for which the chat template's generation prompt leaves no room. "
                    f"Remove the reasoning, {_OTHER_TEMPLATE} (often, {{% set enable_thinking = true %}} will do)"
                )
            shared = re.sub(r"<[^<>]*$", "", shared)  # they may part inside a tag
        return prompt, answered[len(shared) :]

    def _check_shape(self, shape: str) -> tuple[str, ...]:
        """Refuse a `_shape` of which the template drops a part, and return notes on the text that it adds."""
        messages, variables, parts = json.loads(shape)
        prompt, answer = self._split(messages, variables)
        for mark, (part, is_of_answer) in parts.items():
            if mark not in (answer if is_of_answer else prompt):
                raise UserError(f"the tokenizer's chat template drops {part}. Remove that, {_OTHER_TEMPLATE}")
        notes = []
        start = _MARK.partition("{")[0]
        preamble = re.sub(r"<.*?>|\[.*?\]|(?<=>)(system|user)\b", " ", prompt.partition(start)[0]).split()
        if len(preamble) > 4 and not variables.get("tools"):
            notes.append(f"a system prompt that the chat template adds: {' '.join(preamble)!r:.120}")
        if (opening := answer.partition(start)[0]).strip() and messages[-1].keys() == {"role", "content"}:
            notes.append(f"an answer that the chat template begins with {opening!r:.60}")
        return tuple(notes)

    def _unread_keys(self, messages: list[Message], variables: Mapping[str, Any]) -> list[str]:
        keys = {key for message in messages for key in message} | variables.keys()
        unread = keys - self._words - {"role", "content", "reasoning_content"}
        return [f"the key {key!r:.40}, which the chat template does not read" for key in sorted(unread)]

    def _adapted(self, messages: list[Message]) -> list[Message]:
        adapted = self._quoted(messages)
        for message in adapted:
            if message["role"] == "developer" and "developer" not in self._words:
                message["role"] = "system"
        return adapted

    def _quoted(self, value: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise UserError(f"the conversation is nested more than {_DEEPEST} levels deep")
        if isinstance(value, dict):
            return {key: self._quoted(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list):
            return [self._quoted(each, depth + 1) for each in value]
        return self.special.sub(lambda match: QUOTE + match[0], value) if isinstance(value, str) else value

    def _render(self, messages: list[Message], variables: Mapping[str, Any], generation_prompt: bool) -> str:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        options = {**self._variables, **variables, "add_generation_prompt": generation_prompt}
        render = functools.partial(_renderer().apply_chat_template, tokenize=False, **options)
        try:
            with suppress(TypeError):  # DeepSeek's templates take a call's arguments only as a string of JSON
                return render(messages, chat_template=self._sources[name])
            return render(list(map(_with_arguments_as_json, messages)), chat_template=self._sources[name])
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"the tokenizer's chat template fails on the conversation: {error}") from None


@functools.cache
def _renderer() -> Any:
    """Return a transformers tokenizer that knows no tokens, since rendering needs none."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


def _shape(messages: list[Message], variables: Mapping[str, Any]) -> list[Any]:
    """Return the conversation with a mark in place of each text, and what each mark stands for.

    A rendering of this shows what a template drops, however it escapes text, and many records share one shape.
    """
    parts: dict[str, tuple[str, bool]] = {}

    def mark(part: str, is_of_answer: bool = False) -> str:
        parts[name := _MARK.format(len(parts))] = (part, is_of_answer)
        return name

    shaped = []
    for number, message in enumerate(messages, start=1):
        role = message["role"]
        is_last = number == len(messages)
        turn: Message = {"role": role, "content": ""}
        if _THINK.split(message["content"])[-1].strip():
            turn["content"] = mark(f"the text of a turn of the role {role}", is_last)
        if is_last and "reasoning_content" in message:  # a template may well forget earlier reasoning
            turn["reasoning_content"] = mark("the answer's reasoning", is_last)
        if "tool_calls" in message:
            calls = [
                {"name": "f", "arguments": {"x": mark("a tool call", is_last)}} for _ in message["tool_calls"]
            ]
            turn["tool_calls"] = [{"id": "call12345", "type": "function", "function": call} for call in calls]
        if role == "tool":
            turn |= {"name": "f", "tool_call_id": "call12345"}
        shaped.append(turn)
    variables = dict(variables)
    if variables.get("tools"):
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        tool = {"name": "f", "description": mark("the definitions of tools"), "parameters": parameters}
        variables["tools"] = [{"type": "function", "function": tool}]
    if variables.get("documents"):
        variables["documents"] = [{"title": "x", "text": mark("the documents")}]
    return [shaped, variables, parts]


def _check_whole(message: Message, answer: str) -> None:
    """Refuse an answer of which the template kept only a part, as some do with a think block."""
    kept = "".join(answer.split())
    for part in _THINK.split(message["content"]):
        if "".join(part.split()) not in kept:
            raise UserError(
                f"the tokenizer's chat template drops or rewrites {part.strip()!r:.40} in an answer. "
                f"Remove that, {_OTHER_TEMPLATE}"
            )


def _check_content(content: Any) -> None:
    text = json.dumps(content, ensure_ascii=False, default=str)
    if len(text) > _LONGEST:
        raise UserError(f"the conversation has {len(text):,} characters, and the limit is {_LONGEST:,}")
    check_unicode(text)


def _with_arguments_as_json(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message

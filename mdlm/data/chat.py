"""The layouts of chat and instruction records, each turned into messages as chat templates take them."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mdlm.errors import UserError

Message = dict[str, Any]

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt")
_QUESTIONS = ("question", "query", "problem")
_INPUTS = ("input", "context")
_ANSWERS = ("chosen", "output", "response", "completion")
_SOLUTIONS = ("solution", "answer")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_LABELS = ("label", "kto_tag")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_MOST_TURNS = 2000


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    targets: list[int]  # the assistant turns to train on
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, documents and the like
    notes: tuple[str, ...] = ()  # what is left out, each in words that follow "5 records with"


def plain_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record with each key also in lower case and without spaces round it."""
    return {key.strip().lower(): value for key, value in record.items()} | dict(record)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{text[error.start]!a} in the text is half a character. Remove it") from None


def is_chat(keys: Collection[str]) -> bool:
    def has(*names: str) -> bool:
        return any(name in keys for name in names)

    if has(*_TURNS) or (has(*_PROMPTS) and has(*_ANSWERS, "instances")):
        return True
    is_pair = has(*_PROMPTS, *_QUESTIONS, "input") and has(*_ANSWERS, *_SOLUTIONS)
    return not has("text") and (is_pair or has("chosen"))


def conversations(record: Any) -> Iterator[Conversation]:
    """Yield the record's conversation, or in Self-Instruct's layout one for each instance."""
    if not isinstance(record, dict) or not is_chat(plain_keys(record)):
        raise UserError(f"the file holds chat, and {record!r:.60} has no chat layout. Mend that record")
    fields = _Fields(record)
    if (instances := fields.take("instances")) is None:
        yield _conversation(fields)
        return
    for instance in _list(instances, "instances"):
        yield _conversation(_Fields(fields.left | _object(instance, "an instance")))


def read_messages(turns: Any) -> list[Message]:
    """Return turns of any layout as messages. Keys that are not known here are left for the template."""
    return [_message(_Fields(_object(turn, "a turn"))) for turn in _list(turns, "the conversation")]


class _Fields:
    """A record's values, which are taken out as they are read, so that the unread ones can be reported."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        # Tables have no absent keys: they write null, an empty cell or NaN.
        self.keys = {key.strip().lower() for key in record}
        self.left = {key.strip().lower(): value for key, value in record.items() if not _is_absent(value)}

    def take(self, *keys: str) -> Any:
        return next((self.left.pop(key) for key in keys if key in self.left), None)


def _conversation(fields: _Fields) -> Conversation:
    messages, first_target = _messages(fields)
    if len(messages) > _MOST_TURNS:
        raise UserError(f"the conversation has {len(messages):,} turns, and the limit is {_MOST_TURNS:,}")
    if system := _text(fields.take(*_SYSTEMS)):
        if not messages or messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, _said("system", system))
            first_target += 1
        elif messages[0]["content"] != system:
            raise UserError("it has both a system turn and another system prompt under a key of its own")

    targets = []
    notes = []
    for number, message in enumerate(messages):
        weight = message.pop("weight", True)
        if message["role"] != "assistant":
            continue
        if number < first_target:
            notes.append("earlier answers in the prompt, which are not trained on")
        elif _is_false(weight):
            notes.append("an answer of weight 0, which is not trained on")
        elif str(weight).lower() not in ("1", "1.0", "true"):
            raise UserError(f"a turn has the weight {weight!r:.20}, and only 0 and 1 can be honoured")
        elif number == 0 or not (message["content"].strip() or message.keys() & {*_REASONING, "tool_calls"}):
            notes.append("an answer that is empty or follows nothing, which is not trained on")
        else:
            targets.append(number)
    if targets and any(each["role"] == "user" and not each["content"].strip() for each in messages):
        notes.append("a question that is empty or missing, whose answer is still trained on")
    if targets and messages[-1]["role"] != "assistant":
        notes.append("a last turn that has no answer, which is left out")

    if _is_false(fields.take(*_LABELS)):
        return Conversation(messages, [], notes=("label false, which marks a bad answer",))
    variables = _variables(fields)
    notes += [f"the key {key!r:.40}, which is not read" for key in fields.left]
    return Conversation(messages, targets, variables, tuple(dict.fromkeys(notes)))


def _messages(fields: _Fields) -> tuple[list[Message], int]:
    """Return a record's turns, and the first of them that may be trained on."""
    answer = decoded(fields.take(*_ANSWERS, *_SOLUTIONS), only_turns=True)
    if isinstance(answer, dict):
        answer = [answer]
    answers = read_messages(answer) if isinstance(answer, list) else [_said("assistant", answer)]
    turns = fields.take(*_TURNS)
    if answers and answers[0]["role"] != "assistant":  # `chosen` holds the whole conversation
        return answers, 0
    if turns is None:
        messages, first_target = _question(fields)
        return messages + answers, first_target
    messages = read_messages(turns)
    if answer is None:
        return messages, 0
    if not messages or messages[-1]["role"] != "assistant":
        return messages + answers, len(messages)
    if answers and messages[-1]["content"] != answers[-1]["content"]:
        raise UserError("its last turn is an answer, and it has another one under a key of its own")
    return messages, 0


def _question(fields: _Fields) -> tuple[list[Message], int]:
    """Return the turns before a record's answer, and the first of them that may be trained on."""
    history = []
    for pair in _list(fields.take("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError("history must be a list of [prompt, reply] pairs")
        history += [_said("user", pair[0]), _said("assistant", pair[1])]
    prompt = decoded(fields.take(*_PROMPTS), only_turns=True)
    if isinstance(prompt, list):
        messages = history + read_messages(prompt)
        return messages, len(messages)
    if not fields.keys & {*_PROMPTS, *_QUESTIONS, *_INPUTS, *_TURNS}:
        raise UserError("it has an answer and no prompt. Put the question under the key prompt")
    parts = [_text(prompt)]
    if (question := _text(fields.take(*_QUESTIONS))) not in parts[0]:
        parts.append(question)
    parts += [_text(fields.take(key)) for key in _INPUTS]
    return [*history, _said("user", "\n".join(part for part in parts if part.strip()))], 0


def _variables(fields: _Fields) -> dict[str, Any]:
    variables = dict(_object(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs"))
    if tools := _list(fields.take(*_TOOLS) or [], "tools"):
        variables["tools"] = [_function(_object(tool, "a tool")) for tool in tools]
    if documents := _list(fields.take("documents") or [], "documents"):
        variables["documents"] = documents
    return variables


def _message(turn: _Fields) -> Message:
    name = str(turn.take("role", "from")).strip().lower()
    if name not in _ROLES:
        raise UserError(f"the role {name!r:.40} is not one of {', '.join(_ROLES)}")
    if not turn.keys & {"content", "value", "tool_calls", "function_call", *_REASONING}:
        raise UserError(f"a turn has no content or value, only {', '.join(sorted(turn.keys)):.80}")
    content = turn.take("content", "value")
    is_call = name == "function_call"  # ShareGPT's role, whose content is the call
    calls = content if is_call else turn.take("tool_calls", "function_call")
    message = _said(_ROLES[name], None if is_call else content)
    if reasoning := _text(turn.take(*_REASONING)):
        message["reasoning_content"] = reasoning
    if calls := decoded(calls):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | turn.left


def _call(call: Any) -> dict[str, Any]:
    """Return the call with its arguments as an object. OpenAI's API writes them as a string of JSON."""
    call = _function(_object(call, "a tool call"))
    arguments = _object(call["function"].get("arguments") or {}, "a tool call's arguments")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _function(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a tool or a call in the form {"type": "function", "function": {"name": ...}}."""
    entry = {key: value for key, value in entry.items() if value is not None}
    if "function" not in entry:
        entry = {"type": "function", "function": entry}
    if not isinstance(entry["function"], dict) or not isinstance(entry["function"].get("name"), str):
        raise UserError(f"the tool or call {entry['function']!r:.60} has no name")
    return entry


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": _text(content)}


def _text(content: Any) -> str:
    if content is None:
        return ""
    if isinstance(content, str | int | float):  # an answer such as 42 may have passed through a spreadsheet
        return str(content)
    with suppress(KeyError, TypeError):
        return "".join(part["text"] for part in content)  # a list of typed parts
    raise UserError(f"a message holds {content!r:.60}, and only text can be trained on")


def _is_absent(value: Any) -> bool:
    return value is None or value == "" or value != value


def _is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("0", "0.0", "false")


def decoded(value: Any, only_turns: bool = False) -> Any:
    """Return what a string of JSON holds, as tables store lists. With `only_turns`, other JSON stays text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        content = json.loads(value)
    except (ValueError, RecursionError):
        return value
    turns = content if isinstance(content, list) else [content]
    are_turns = turns and all(
        isinstance(turn, dict) and (turn.keys() >= {"role", "content"} or turn.keys() >= {"from", "value"})
        for turn in turns
    )
    return content if are_turns or not only_turns else value


def _list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := decoded(value), list):
        raise UserError(f"{what} must be a list, not {value!r:.60}")
    return value


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value := decoded(value), dict):
        raise UserError(f"{what} must be an object, not {value!r:.60}")
    return value

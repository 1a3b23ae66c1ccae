"""The layouts of chat and instruction records, each turned into messages."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from mdlm.errors import UserError

Conversation = list[dict[str, str]]

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt")
_INPUTS = ("input", "context")
_ANSWERS = ("output", "response", "completion")
_EXTRAS = ("instances", "system", "system_prompt", "history", "label", "tools", "functions")
KEYS = {*_TURNS, *_PROMPTS, *_INPUTS, *_ANSWERS, *_EXTRAS}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def plain_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record, with each key also in lower case and without spaces round it."""
    return {key.strip().lower(): value for key, value in record.items()} | dict(record)


def is_chat(keys: Collection[str]) -> bool:
    def has(*names: str) -> bool:
        return any(name in keys for name in names)

    return has(*_TURNS) or (has(*_PROMPTS) and has(*_ANSWERS, "instances"))


def conversations(record: Mapping[str, Any]) -> list[Conversation]:
    """One conversation, or in Self-Instruct's layout one for each instance."""
    if record.get("instances") is not None:
        shared = {**record, "instances": None}
        instances = [plain_keys(_object(instance)) for instance in _list(record["instances"], "instances")]
        return [found for instance in instances for found in conversations(shared | instance)]
    if any(key in record for key in _TURNS):
        messages = _messages(_first(record, _TURNS) or [])
    else:
        messages = [
            message for pair in _list(record.get("history") or [], "history") for message in _pair(pair)
        ]
        prompt, answer = _first(record, _PROMPTS), _first(record, _ANSWERS)
        if isinstance(prompt, list):
            messages += _messages(prompt)
        else:
            parts = _text(prompt), _text(_first(record, _INPUTS))
            messages.append({"role": "user", "content": "\n".join(part for part in parts if part.strip())})
        messages += (
            _messages(answer)
            if isinstance(answer, list)
            else [{"role": "assistant", "content": _text(answer)}]
        )
    system = _text(_first(record, ("system", "system_prompt")))
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return [messages]


def unheeded(record: Mapping[str, Any]) -> tuple[str, ...]:
    """What the record asks for and training does not do, each in words that follow "5 records with"."""
    turns = [turn for turn in _first(record, _TURNS) or [] if isinstance(turn, dict)]
    tools = _first(record, ("tools", "functions"))
    found = {
        "label false, which marks a bad answer, trained on like any other": record.get("label") is False,
        "a turn of weight 0, trained on like any other": any(turn.get("weight") == 0 for turn in turns),
        "definitions of tools, which the model is not shown": tools not in (None, "", "[]", []),
    }
    return tuple(words for words, present in found.items() if present)


def _messages(turns: Any) -> Conversation:
    messages = []
    for turn in _list(turns, "the conversation"):
        turn = plain_keys(_object(turn))
        role = _first(turn, ("role", "from"))
        if (known := _ROLES.get(str(role).strip().lower())) is None:
            raise UserError(f"the role {role!r:.40} is not one of {', '.join(_ROLES)}")
        if not turn.keys() & {"content", "value", "tool_calls"}:
            raise UserError(f"a turn has no content or value, only {', '.join(turn):.80}")
        parts = [_text(_first(turn, ("content", "value")))]
        if calls := turn.get("tool_calls"):
            parts.append(json.dumps(calls, ensure_ascii=False, default=str))
        messages.append({"role": known, "content": "\n".join(filter(None, parts))})
    return messages


def _pair(pair: Any) -> Conversation:
    if not isinstance(pair, list) or len(pair) != 2:
        raise UserError("history must be a list of [prompt, reply] pairs")
    return [{"role": "user", "content": _text(pair[0])}, {"role": "assistant", "content": _text(pair[1])}]


def _text(content: Any) -> str:
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if type(content) in (int, float):  # an answer such as 42 that passed through a spreadsheet
        return "" if content != content else str(content)  # pandas writes an empty cell as NaN
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise UserError(f"a message holds {content!r:.60}, and only text can be trained on")


def _first(record: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _list(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise UserError(f"{what} must be a list, not {value!r:.60}")
    return value


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"a turn must be an object with a role and content, not {value!r:.60}")
    return value

"""Records that post-training reads whole: a prompt with any other columns, or a prompt with two answers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mdlm.data import chat
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError

PROMPT_KEYS = ("prompt", "instruction", "question", "query", "problem")
_TEMPLATE_VARIABLES = ("tools", "documents")


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    given: Any = ""  # as a reward function gets it: text, or messages
    columns: Mapping[str, Any] = field(default_factory=dict)
    place: str = ""  # its file and line
    is_chat: bool = False  # it went through the chat template
    answers: tuple[list[int], ...] = ()  # of a pair: the chosen and the rejected one, each with its end token


def read_prompt(record: Any, place: str, tokenizer: Tokenizer, text_is_chat: bool) -> Prompt:
    """With `text_is_chat`, a prompt that is plain text becomes a user's turn."""
    if not isinstance(record, dict):
        raise UserError(f'there is {record!r:.60} where a record such as {{"prompt": "..."}} should be')
    fields = _filled(record)
    columns = {
        name.strip(): value for name, value in record.items() if name.strip().lower() not in ("prompt", "")
    }
    variables = dict(chat.decoded(fields.get("chat_template_kwargs")) or {})
    variables |= {name: chat.decoded(fields[name]) for name in _TEMPLATE_VARIABLES if name in fields}
    if (given := _given(fields)) is None and chat.is_chat(fields):  # its last answer is left to the model
        conversation = next(chat.conversations(record))
        given = conversation.messages[: max(conversation.targets, default=None)]
        variables = conversation.variables
    if given is None:
        raise UserError(
            f"the record has no prompt, only {', '.join(fields):.200}. Name it with 'data.columns={{prompt: NAME}}'"
        )
    if isinstance(given, list):
        ids = tokenizer.chat_prompt(given, **variables)
    elif not text_is_chat:
        text = given.removesuffix(" ") if tokenizer.words_carry_space else given  # the next token brings it
        return Prompt(tokenizer.start_ids + tokenizer.encode(text), given, columns, place)
    elif tokenizer.template.is_prompt(given):  # the template has been applied already
        ids = tokenizer.encode_rendered([given])[0]
    else:
        turns = [{"role": "system", "content": fields["system"]}] if "system" in fields else []
        ids = tokenizer.chat_prompt([*turns, {"role": "user", "content": given}], **variables)
    return Prompt(ids, given, columns, place, is_chat=True)


def read_pair(record: Any, place: str, tokenizer: Tokenizer, text_is_chat: bool) -> Prompt:
    """Read TRL's, Alpaca's or ShareGPT's layout. Each answer gets the tokens that fine-tuning would give it."""
    fields = _filled(record) if isinstance(record, dict) else {}
    for key in ("chosen", "rejected"):
        if fields.get(key, []) == []:
            raise UserError(
                f"the record has no {key} answer. A pair needs chosen and rejected; name other columns with "
                "'data.columns={chosen: A, rejected: B}'"
            )
    answers = [chat.decoded(fields.pop(key), only_turns=True) for key in ("chosen", "rejected")]
    given = _given(fields)
    if all(isinstance(answer, str) for answer in answers):
        if given is None and not chat.is_chat(
            {*fields, "output"}
        ):  # the prompt is their common start, as it is
            fields["prompt"] = given = _shared_words(*answers)
            answers = [answer[len(given) :] for answer in answers]
            text_is_chat = False
        if isinstance(given, str) and (not text_is_chat or tokenizer.template.is_prompt(given)):
            return _with_answers(
                read_prompt({"prompt": given}, place, tokenizer, text_is_chat), answers, tokenizer
            )
    elif given is not None:  # some also hold the chosen conversation as `messages`
        fields.pop("messages", None)

    examples = [list(tokenizer.template.examples(fields | {"chosen": answer}))[-1] for answer in answers]
    if not all(example.answer for example in examples):
        raise UserError("its chosen or its rejected answer is empty, or is not the assistant's")
    if examples[0].prompt != examples[1].prompt:
        raise UserError("its chosen and rejected conversations differ before their last answer")
    encoded = tokenizer.encode_chats(examples)
    ids, is_answer = encoded[0]
    answer_ids = tuple(ids[is_answer].tolist() for ids, is_answer in encoded)
    return Prompt(ids[: is_answer.argmax()].tolist(), place=place, is_chat=True, answers=answer_ids)


def _filled(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items() if value not in (None, "")}


def _given(fields: Mapping[str, Any]) -> Any:
    """Return `prompt` as it is, or a question with its input and context joined as for fine-tuning, or None."""
    if "history" in fields or not fields.keys() & PROMPT_KEYS:
        return None
    keys = ["prompt"] if "prompt" in fields else [*PROMPT_KEYS, "input", "context"]
    parts = [chat.decoded(fields[key], only_turns=True) for key in keys if key in fields]
    if isinstance(parts[0], list):
        return parts[0]
    if not isinstance(parts[0], str):
        raise UserError(f"the prompt {parts[0]!r:.60} is neither text nor a list of messages")
    chat.check_unicode(text := "\n".join(map(str, parts)))
    return text


def _with_answers(prompt: Prompt, answers: list[str], tokenizer: Tokenizer) -> Prompt:
    """Continue a prompt with two texts, as they are."""
    chat.check_unicode("".join(answers))
    is_spaced = not prompt.is_chat and tokenizer.words_carry_space and prompt.given.endswith(" ")
    end_id = tokenizer.turn_end_id if prompt.is_chat else tokenizer.eos_id
    end = [] if end_id is None else [end_id]
    encoded = tuple(tokenizer.encode_after(f" {answer}" if is_spaced else answer) + end for answer in answers)
    return replace(prompt, answers=encoded)


def _shared_words(chosen: str, rejected: str) -> str:
    """Return the common start of two texts, up to the space before the first word that differs."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    return shared[: max(shared.rfind(" "), 0)]

"""Records that post-training reads whole: a prompt with any other columns, or a prompt with two answers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mdlm.data import chat
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError

PROMPT_KEYS = ("prompt", "question", "problem", "query")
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
    fields = chat.plain_keys(record)
    key = next((key for key in PROMPT_KEYS if fields.get(key) is not None), None)
    columns = {name: value for name, value in record.items() if name != "prompt"}
    variables = dict(chat.decoded(fields.get("chat_template_kwargs")) or {})
    variables |= {name: chat.decoded(fields[name]) for name in _TEMPLATE_VARIABLES if fields.get(name)}
    if key and not (chat.is_chat(fields) and fields.keys() & {"input", "context", "history"}):
        given = chat.decoded(fields[key], only_turns=True)
    elif chat.is_chat(fields):  # a record for fine-tuning: its last answer is left to the model
        conversation = next(chat.conversations(record))
        given = conversation.messages[: max(conversation.targets, default=None)]
        variables = conversation.variables
    else:
        raise UserError(
            f"the record has no prompt, only {', '.join(record):.200}. Name it with 'data.columns={{prompt: NAME}}'"
        )
    if isinstance(given, list):
        return Prompt(tokenizer.chat_prompt(given, **variables), given, columns, place, is_chat=True)
    if not isinstance(given, str):
        raise UserError(f"the prompt {given!r:.60} is neither text nor a list of messages")
    chat.check_unicode(given)
    if not text_is_chat:
        text = given.removesuffix(" ") if tokenizer.words_carry_space else given  # the next token brings it
        return Prompt(tokenizer.start_ids + tokenizer.encode(text), given, columns, place)
    if tokenizer.template.is_prompt(given):  # the template has been applied already
        return Prompt(tokenizer.encode_rendered([given])[0], given, columns, place, is_chat=True)
    turns = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    ids = tokenizer.chat_prompt([*turns, {"role": "user", "content": given}], **variables)
    return Prompt(ids, given, columns, place, is_chat=True)


def read_pair(record: Any, place: str, tokenizer: Tokenizer, text_is_chat: bool) -> Prompt:
    """Read TRL's, Alpaca's or ShareGPT's layout. Each answer gets the tokens that fine-tuning would give it."""
    fields = chat.plain_keys(record) if isinstance(record, dict) else {}
    for key in ("chosen", "rejected"):
        if fields.get(key) in (None, "", []):
            raise UserError(
                f"the record has no {key} answer. A pair needs chosen and rejected; name other columns with "
                "'data.columns={chosen: A, rejected: B}'"
            )
    answers = [chat.decoded(fields[key], only_turns=True) for key in ("chosen", "rejected")]
    others = {
        key: value for key, value in fields.items() if key.strip().lower() not in ("chosen", "rejected")
    }
    are_texts = all(isinstance(answer, str) for answer in answers)
    if (
        are_texts
        and not chat.is_chat({*others, "output", "text"})
        and not others.keys() & {*PROMPT_KEYS, "input"}
    ):
        shared = _shared_words(*answers)  # TRL's implicit prompt
        others["prompt"] = shared
        answers = [answer[len(shared) :] for answer in answers]
    prompt = chat.decoded(others.get("prompt"), only_turns=True)
    if are_texts and isinstance(prompt, str) and not text_is_chat:
        return _plain_pair(prompt, answers, place, tokenizer)

    if all(isinstance(answer, list) for answer in answers):  # some also hold the chosen one as `messages`
        others = {key: value for key, value in others.items() if key != "messages" or prompt is None}
    examples = [list(tokenizer.template.examples(others | {"chosen": answer}))[-1] for answer in answers]
    if not all(example.answer for example in examples):
        raise UserError("its chosen or its rejected answer is empty, or is not the assistant's")
    if examples[0].prompt != examples[1].prompt:
        raise UserError("its chosen and rejected conversations differ before their last answer")
    encoded = tokenizer.encode_chats(examples)
    ids, is_answer = encoded[0]
    answer_ids = tuple(ids[is_answer].tolist() for ids, is_answer in encoded)
    return Prompt(ids[: is_answer.argmax()].tolist(), place=place, is_chat=True, answers=answer_ids)


def _plain_pair(prompt: str, answers: list[str], place: str, tokenizer: Tokenizer) -> Prompt:
    chat.check_unicode("".join([prompt, *answers]))
    space = " " if tokenizer.words_carry_space and prompt.endswith(" ") else ""
    end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    answer_ids = tuple(tokenizer.encode_after(space + answer) + end for answer in answers)
    return Prompt(
        tokenizer.start_ids + tokenizer.encode(prompt.removesuffix(space)), place=place, answers=answer_ids
    )


def _shared_words(chosen: str, rejected: str) -> str:
    """Return the common start of two texts, up to the space before the first word that differs."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    return shared[: max(shared.rfind(" "), 0)]

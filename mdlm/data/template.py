"""Chat templates: from messages to text, and to where in that text the answers are."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from mdlm.errors import UserError

Messages = Sequence[Mapping[str, Any]]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)

# Marks travel through the template inside the messages. Unicode reserves U+FDD0 for such private use.
_OPEN, _CLOSE, _QUOTE = (f"\ufdd0{name}\ufdd0" for name in ("open", "close", "quote"))
_MARKS = re.compile(f"({_OPEN}|{_CLOSE}|{_QUOTE})")
# Some templates print today's date. A fixed one keeps the tokens the same from day to day.
_TODAY = date(2025, 1, 1)


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[tuple[int, int]]  # the characters of each assistant turn's content
    quoted: list[int]  # where a message spells out a special token, which is to stay text
    unheeded: tuple[str, ...] = ()  # what its record says beside the messages, to no effect


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str], special_tokens: Sequence[str]) -> None:
        # A template comes with a download, so it runs in the sandbox, with what transformers offers it.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        environment.globals.update(variables, raise_exception=_refuse, strftime_now=_TODAY.strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise UserError(f"The tokenizer's chat template is broken: {error}. Mend or remove it.") from None
        self._special = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")

    def render(self, messages: Messages, generation_prompt: bool = False) -> Rendered:
        marked = [{**message, "content": self._marked(message)} for message in messages]
        try:
            output = self._template.render(messages=marked, add_generation_prompt=generation_prompt)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the tokenizer's chat template refuses the conversation: {error}") from None
        text = ""
        places: dict[str, list[int]] = {_OPEN: [], _CLOSE: [], _QUOTE: []}
        for part in _MARKS.split(output):
            if part in places:
                places[part].append(len(text))
            else:
                text += part
        if generation_prompt:
            return Rendered(text, [], places[_QUOTE])
        contents = [message["content"] for message in messages if message["role"] == "assistant"]
        if not len(contents) == len(places[_OPEN]) == len(places[_CLOSE]):
            raise UserError(
                "the tokenizer's chat template drops or rewrites an answer, so it cannot be found"
            )
        answers = []
        for content, start, stop in zip(contents, places[_OPEN], places[_CLOSE], strict=True):
            before, _, after = _margins(content)  # these belong to the answer unless the template trims them
            start -= len(before) * text.endswith(before, 0, start)
            answers.append((start, stop + len(after) * text.startswith(after, stop)))
        return Rendered(text, answers, places[_QUOTE])

    def _marked(self, message: Mapping[str, Any]) -> str:
        content = self._special.sub(lambda match: _QUOTE + match[0], message["content"])
        if message["role"] != "assistant":
            return content
        before, core, after = _margins(content)
        return f"{before}{_OPEN}{core}{_CLOSE}{after}"


def _margins(content: str) -> tuple[str, str, str]:
    core = content.strip()
    start = len(content) - len(content.lstrip())
    return content[:start], core, content[start + len(core) :]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """transformers' {% generation %} block, which changes nothing in the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)

"""Text and conversations to ids, and back."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from mdlm.data.template import PLAIN_TEMPLATE, QUOTE, ChatTemplate, Example
from mdlm.errors import UserError

BYTES = "bytes"
END_OF_TEXT = "<|endoftext|>"
_MASK = "<|mask|>"
_SHORT_TEXT = 2048  # characters
_SHORT_PART = re.compile(rf"(?s).{{{_SHORT_TEXT}}}.*?[a-z](?= [a-z])|.+")


class Tokenizer:
    """Text stays text: spelling out a special token never produces its id, and `encode` adds none."""

    def __init__(
        self,
        name: str,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        chat_template: str | dict[str, str] | None = None,
        start_ids: Sequence[int] = (),
    ) -> None:
        """Wrap `backend`. `named_tokens` holds `eos_token` and the like. `start_ids`, such as BOS, open a document."""
        self.name = name
        self.chat_template = chat_template
        self.start_ids = list(start_ids)
        self._named = {
            key: token for key, token in named_tokens.items() if backend.token_to_id(token) is not None
        }
        known = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        backend.add_special_tokens([token for token in self._named.values() if token not in known])
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self._backend = backend
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        end = self._named.get("eos_token") or self._named.get("sep_token")
        self.eos_id: int | None = backend.token_to_id(end) if end else None
        added = backend.get_added_tokens_decoder()
        self._special: dict[int, str] = {id: token.content for id, token in added.items() if token.special}

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        cut_texts = [self._cut_between_words(text) for text in texts]
        parts = [part for cut_text in cut_texts for part in cut_text]
        encodings = iter(self._backend.encode_batch_fast(parts, add_special_tokens=False))
        return [
            np.concatenate([np.array(next(encodings).ids, np.uint32) for _ in cut_text])
            for cut_text in cut_texts
        ]

    def _cut_between_words(self, text: str) -> list[str]:
        """The library encodes short texts up to half again as fast as long ones."""
        is_long = len(text) > 2 * _SHORT_TEXT
        return _SHORT_PART.findall(text) if is_long and self._encodes_words_apart else [text]

    @cached_property
    def _encodes_words_apart(self) -> bool:
        """Whether a cut before the space between two words can change no token."""
        backend = self._backend
        if backend.pre_tokenizer is None or len(backend.pre_tokenizer.pre_tokenize_str("of the")) != 2:
            return False
        added = backend.get_added_tokens_decoder().values()
        if any(token.rstrip or re.search("[a-z] ", token.content) for token in added):
            return False
        return self.encode("of") + self.encode(" the") == self.encode("of the")

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(id) for id in ids], skip_special_tokens=False)

    def token_texts(self) -> list[str]:
        """Return what each id stands for, with no text for a special token."""
        return self._backend.decode_batch([[id] for id in range(self.vocab_size)])

    def token_id(self, token: str | None) -> int | None:
        return self._backend.token_to_id(token) if token else None

    @cached_property
    def mask_id(self) -> int | None:
        """Return the id of its own mask token. Some encoders' files have one, and do not name it."""
        ids = map(self.token_id, [self._named.get("mask_token"), "[MASK]", "<mask>"])
        return next((id for id in ids if id is not None), None)

    @cached_property
    def frame_ids(self) -> list[int]:
        """Return the ids that the tokenizer's own post-processor puts round a text, such as [CLS] and [SEP]."""
        return self._backend.encode("").ids

    def encode_after(self, text: str) -> list[int]:
        """Encode text that continues other text, so without the space that SentencePiece puts first."""
        return self._encode_after(text, self._backend)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Return the conversation so far, up to where the assistant's answer begins."""
        return self.encode_rendered([self.template.prompt(list(messages), **variables)])[0]

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode what a chat template wrote. Its special tokens are read, and those that it quoted are not."""
        heads = [text.partition(QUOTE)[0] for text in texts]
        encodings = self._markup_backend.encode_batch_fast(heads, add_special_tokens=False)
        return [
            encoding.ids if head == text else encoding.ids + self._encode_rendered_after(text[len(head) :])
            for encoding, head, text in zip(encodings, heads, texts, strict=True)
        ]

    def encode_chats(self, examples: Sequence[Example]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each example's ids, and loss mask: all after the prompt, through the end of the turn."""
        prompts = self.encode_rendered([example.prompt for example in examples])
        wholes = self.encode_rendered([example.text for example in examples])
        encoded = []
        for example, prompt, ids in zip(examples, prompts, wholes, strict=True):
            if ids[: len(prompt)] != prompt:  # a token spans the join, and the model gets the prompt's own
                ids = prompt + self._encode_rendered_after(example.answer)
            answer = ids[len(prompt) :]
            ends = [answer.index(id) + 1 for id in self.stop_ids if id in answer]
            loss_mask = np.zeros(len(ids), bool)
            loss_mask[len(prompt) : len(prompt) + min(ends, default=len(answer))] = True
            encoded.append((np.array(ids, np.uint32), loss_mask))
        return encoded

    def reply(self, text: str) -> str:
        """Return what a model wrote after a chat prompt, less the markup that the template puts round any answer."""
        opening, closing = self._frame
        for id in self.stop_ids:
            closing = closing.partition(self._special[id])[0]
        return text.removeprefix(opening).removesuffix(closing)

    @cached_property
    def template(self) -> ChatTemplate:
        variables = dict(self._named)
        if self.eos_id is not None:
            variables["eos_token"] = self._special[self.eos_id]
        return ChatTemplate(self.chat_template or PLAIN_TEMPLATE, variables, list(self._special.values()))

    @cached_property
    def turn_end_id(self) -> int | None:
        """Return the token with which the chat template ends an answer, or else the end token."""
        if not self.chat_template:
            return self.eos_id
        inner = ""
        with suppress(UserError):  # a token that also ends the reasoning does not end the turn
            inner = self.template.frame(reasoning_content="a")[0]
        for id in self.encode_rendered([self._frame[1]])[0]:
            if id in self._special and self._special[id] not in inner:
                return id
            if id not in self._special and self.decode([id]).strip():
                break
        return self.eos_id

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Return the ids that end a document or an assistant's turn."""
        return tuple(dict.fromkeys(id for id in (self.eos_id, self.turn_end_id) if id is not None))

    @cached_property
    def words_carry_space(self) -> bool:
        """Say whether the space before a word is a part of the word's token, as in most BPEs."""
        return any(piece[:1] in "Ġ▁" and piece[1:].isalpha() for piece in self._backend.get_vocab())

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """Return the UTF-8 bytes of text that each id stands for; 0 for special tokens."""
        settings = json.loads(self._backend.to_str())
        byte_level = '"ByteLevel"' in json.dumps([settings["pre_tokenizer"], settings["decoder"]])
        model = settings["model"]
        prefix = model.get("continuing_subword_prefix") or ""
        suffix = model.get("end_of_word_suffix") or ""

        def length(piece: str) -> int:
            # WordPiece marks the pieces that no space precedes, and some BPEs those that one follows.
            spaces = int(not piece.startswith(prefix) if prefix else bool(suffix) and piece.endswith(suffix))
            piece = piece.removesuffix(suffix).removeprefix(prefix)
            if byte_level:  # a character stands for a byte
                return len(piece) + spaces
            if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return 1
            return len(piece.replace("▁", " ").encode()) + spaces

        lengths = np.zeros(self.vocab_size, np.int64)
        for piece, id in self._backend.get_vocab(with_added_tokens=False).items():
            lengths[id] = length(piece)
        for id, token in self._backend.get_added_tokens_decoder().items():
            lengths[id] = 0 if token.special else len(token.content.replace("▁", " ").encode())
        return lengths

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that is equal for tokenizers that turn all text and chat into the same ids."""
        parts = [self._backend.to_str(), self._named, self.chat_template, *self.start_ids]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def same_ids(self, other: "Tokenizer") -> bool:
        """Say whether every id means the same to both, as for a base model and its instruction-tuned sibling."""
        return self._backend.get_vocab() == other._backend.get_vocab()

    def save(self, folder: str | Path, mask_id: int | None = None) -> None:
        """Write tokenizer.json and tokenizer_config.json, which transformers can read too.

        With `mask_id` they also name a mask token and a padding token, as its fill-mask pipeline needs.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "mdlm_name": self.name}
        config |= self._named
        backend = self._backend
        if mask_id is not None and self.eos_id is not None:
            config.setdefault("pad_token", self._special[self.eos_id])
        if mask_id is not None and mask_id >= self.vocab_size:
            backend = self._with_mask_at(mask_id)
            config |= {"mask_token": backend.id_to_token(mask_id), "mdlm_vocab_size": self.vocab_size}
        elif mask_id in self._special:
            config["mask_token"] = self._special[mask_id]
        if self.start_ids:
            config["mdlm_start_ids"] = self.start_ids
        if isinstance(self.chat_template, dict):
            templates = self.chat_template.items()
            config["chat_template"] = [{"name": name, "template": source} for name, source in templates]
        elif self.chat_template:
            config["chat_template"] = self.chat_template
        (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    def _with_mask_at(self, mask_id: int) -> tokenizers.Tokenizer:
        """Return a copy with new tokens up to the mask. mdlm leaves them out when it reads the files."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens([f"<|unused_id_{id}|>" for id in range(self.vocab_size, mask_id)])
        name = _MASK if self.token_id(_MASK) is None else f"<|mask_{mask_id}|>"
        backend.add_special_tokens([tokenizers.AddedToken(name, lstrip=self.words_carry_space)])
        return backend

    @cached_property
    def _markup_backend(self) -> tokenizers.Tokenizer:
        """Return a copy that does read special tokens, for what a chat template writes."""
        return tokenizers.Tokenizer.from_str(self._backend.to_str())

    @cached_property
    def _frame(self) -> tuple[str, str]:
        with suppress(UserError):  # plain text needs no template, and chat reports a broken one
            return self.template.frame()
        return "", ""

    def _encode_rendered_after(self, text: str) -> list[int]:
        first, *quoted = text.split(QUOTE)
        ids = self._encode_after(first, self._markup_backend)
        for part in quoted:
            token = match[0] if (match := self.template.special.match(part)) else ""
            ids += self.encode_after(token) + self._encode_after(part[len(token) :], self._markup_backend)
        return ids

    @staticmethod
    def _encode_after(text: str, backend: tokenizers.Tokenizer) -> list[int]:
        encode = partial(backend.encode, add_special_tokens=False)
        lead = encode("\n").ids
        both = encode("\n" + text).ids
        return both[len(lead) :] if both[: len(lead)] == lead else encode(text).ids


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    def __init__(self) -> None:
        # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 up.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        substitutes = iter(sorted(character for character in alphabet if ord(character) > 255))
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(substitutes): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([END_OF_TEXT])
        super().__init__(BYTES, backend, {"eos_token": END_OF_TEXT})

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

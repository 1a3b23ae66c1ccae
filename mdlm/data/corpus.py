"""Data that is ready to train on."""

from dataclasses import dataclass, field

from mdlm.data.source import Source
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError
from mdlm.vocabulary import Vocabulary

# The names of sources that have a meaning.
VALIDATION = "validation"
IGNORE = "ignore"
SFT = "sft"
GENERAL = "general"
OPTIONAL_SOURCES = (
    SFT,
    GENERAL,
)  # recipes weigh them whether or not they exist; another absent name is a typo


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    sources: dict[str, Source]
    weights: dict[str, float]  # by source; they need not add up to 1
    validation: Source  # if it has no tokens, the run does not validate
    fingerprint: str  # of the training tokens and of how sequences are made from them, wherever the files lie
    origin: str = "data"
    contents: dict[str, str] = field(default_factory=dict)  # what each source, and the validation, is made of
    notes: tuple[str, ...] = ()

    def default_seq_len(self) -> int:
        if self.vocabulary.image is None:
            raise UserError("trainer.seq_len= is required for text. Set it to 1 or more.")
        return self.vocabulary.image.length

    def describe(self) -> str:
        tokenizer = f"tokenizer {self.tokenizer.name}, " if self.tokenizer else ""
        lines = [
            f"{self.origin}: {self.vocabulary.image or f'{tokenizer}vocabulary {self.vocabulary.size:,}'}"
        ]
        sizes = {
            name: f"{source.tokens:,} tokens" + (f" ({self.contents[name]})" if name in self.contents else "")
            for name, source in {**self.sources, VALIDATION: self.validation}.items()
        }
        if len(self.sources) <= 1:
            lines.append("; validation ".join(sizes.values()))
        else:
            width = max(map(len, sizes))
            total = sum(self.weights.values()) or 1
            for name in self.sources:
                lines.append(f"├── {name:{width}}  {self.weights[name] / total:8.1%}  {sizes[name]}")
            lines.append(f"└── {VALIDATION:{width}}  held out  {sizes[VALIDATION]}")
        return "\n".join([*lines, *self.notes])

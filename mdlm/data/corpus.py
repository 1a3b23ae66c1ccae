"""Data that is ready to train on."""

from dataclasses import dataclass, field

from mdlm.data.names import GENERAL, VALIDATION
from mdlm.data.source import RandomTokens, Source
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import UserError
from mdlm.vocabulary import Vocabulary


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    sources: dict[str, Source]
    weights: dict[str, float]  # by source; they need not add up to 1
    validation: Source
    fingerprint: str  # of the training tokens and of how rows are made from them, wherever the files lie
    origin: str = "data"
    contents: dict[str, str] = field(default_factory=dict)  # what each source, and the validation, is made of
    notes: tuple[str, ...] = ()

    def row_length(self) -> int:
        """For a run that names none."""
        if self.vocabulary.image is None:
            raise UserError("trainer.seq_len= is required for text. Set it to 1 or more.")
        return self.vocabulary.image.length

    def describe(self) -> str:
        tokenizer = f"tokenizer {self.tokenizer.name}, " if self.tokenizer else ""
        ids = self.vocabulary.image or f"{tokenizer}vocabulary {self.vocabulary.size:,}"
        lines = [f"{self.origin}: {ids}"]
        sources = {**self.sources, VALIDATION: self.validation}
        if not self.sources:
            lines.append(self._size(VALIDATION, self.validation))
        elif len(self.sources) == 1:
            (name,) = self.sources
            lines.append(
                f"{self._size(name, sources[name])}; validation {self._size(VALIDATION, self.validation)}"
            )
        else:
            width, total = max(map(len, sources)), sum(self.weights.values())
            for name, source in sources.items():
                branch = "└──" if name == VALIDATION else "├──"
                weight = "held out" if name == VALIDATION else f"{self.weights[name] / (total or 1):.1%}"
                lines.append(f"{branch} {name:{width}}  {weight:>8}  {self._size(name, source)}")
        return "\n".join([*lines, *self.notes])

    def _size(self, name: str, source: Source) -> str:
        return f"{source.tokens:,} tokens" + (f" ({self.contents[name]})" if name in self.contents else "")


def random_corpus(vocab_size: int) -> Corpus:
    """Uniform random tokens, more than any run will use."""
    return Corpus(
        Vocabulary(vocab_size, mask_id=vocab_size),
        tokenizer=None,
        sources={GENERAL: RandomTokens(vocab_size, tokens=2**44, seed=0)},
        weights={GENERAL: 1.0},
        validation=RandomTokens(vocab_size, tokens=2**16, seed=1),
        fingerprint=f"random-{vocab_size}",
        origin="random tokens",
    )

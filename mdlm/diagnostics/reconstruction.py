"""A validation row beside what the model makes of it when part of it is masked."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from mdlm.batch import Batch
from mdlm.core import rng
from mdlm.core.callback import Step
from mdlm.diagnostics.diagnostic import Diagnostic
from mdlm.errors import Count
from mdlm.loss.scorer import Scorer, autocast
from mdlm.models import Denoiser
from mdlm.rows import Rows

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer

_ROWS_TO_TRY = 64  # a chat's prompt may fill its whole row


class Reconstruction(Diagnostic):
    """The row and its masks are the same at every validation, and in every run on the same data."""

    def __init__(
        self, rates: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)], length: Count
    ) -> None:
        self.rates, self.length = rates, length

    def due(self, step: Step) -> bool:
        return step.validated

    def after(self, step: Step, trainer: "Trainer") -> None:
        source, (_, seq_len) = trainer.loader.stream.corpus.validation, trainer.loader.stream.shape(1)
        with (
            trainer.inference(),
            trainer.state.model.network() as model,
        ):
            rows = source.ordered(np.arange(min(source.count(seq_len), _ROWS_TO_TRY)), seq_len)
            if row := rows[np.flatnonzero(rows.loss_mask.any(axis=1))[:1]]:
                step.tables["reconstruction"] = [self._at(rate, row, model, trainer) for rate in self.rates]

    def _at(self, rate: float, rows: Rows, model: Denoiser, trainer: "Trainer") -> dict[str, str | float]:
        loader, corpus, seq_len = trainer.loader, trainer.loader.stream.corpus, rows.length
        loss_mask = np.flatnonzero(rows.loss_mask[0])
        chosen = rng.generator(0, "reconstruction").permutation(loss_mask)[
            : int(np.ceil(rate * len(loss_mask)))
        ]
        masked = np.isin(np.arange(seq_len), chosen)
        batch = loader.objective.factorization.batch(
            rows, masked[None], np.ones((1, seq_len)), loader.mask_id
        )
        if model.reads_time:
            batch = dataclasses.replace(batch, time=np.array([rate]))
        original, filled = rows.tokens[0], rows.tokens[0].copy()
        filled[masked] = _guesses(model, trainer.state.model.scorer, batch)[: len(chosen)]
        shown = loss_mask[: self.length]  # of a chat, the answer

        def text(ids: np.ndarray) -> str:
            return corpus.tokenizer.decode(ids) if corpus.tokenizer else "".join(f"{id} " for id in ids)

        runs = np.split(shown, np.flatnonzero(np.diff(masked[shown])) + 1)
        return {
            "rate": rate,
            "accuracy": round(float(np.mean(filled[masked] == original[masked])), 3),
            "original": text(original[shown]),
            "masked": "".join("░" * len(run) if masked[run].any() else text(original[run]) for run in runs),
            "reconstruction": text(filled[shown]),
        }


def _guesses(model: Denoiser, scorer: Scorer, batch: Batch) -> np.ndarray:
    """The likeliest token at each scored position, from one forward pass."""
    device = model.head().device
    batch = batch.to(device)
    mask = scorer.make_mask(batch.visibility) if batch.visibility else None
    with autocast(device, scorer.dtype):
        hidden = model(batch.tokens, batch.positions, mask, **batch.conditioning)[0, batch.scored]
        return np.concatenate([model.logits(part).argmax(-1).cpu().numpy() for part in hidden.split(256)])

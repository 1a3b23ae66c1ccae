"""The loss of each logged step, by masking rate and by source."""

from typing import TYPE_CHECKING

import numpy as np

from mdlm.batch import Batch
from mdlm.core.callback import Step
from mdlm.diagnostics.diagnostic import Diagnostic
from mdlm.diffusion import by_rate

if TYPE_CHECKING:
    from mdlm.training.trainer import Trainer


class LossBreakdown(Diagnostic):
    """It only sorts the losses that the step computes anyway, so it is always on."""

    def due(self, step: Step) -> bool:
        return step.logged

    def after(self, step: Step, trainer: "Trainer") -> None:
        loader = trainer.loader
        names = list(loader.stream.corpus.sources)
        rates, sources = np.zeros(by_rate.COLUMNS), np.zeros((2, len(names)))
        for batch, on_device in zip(step.batches, trainer.output.token_losses, strict=True):
            token_losses = on_device.cpu().numpy()
            rates += by_rate.tally(batch, token_losses, loader.objective.factorization).sum(axis=0)
            sources += _by_source(batch, token_losses, len(names))
        all_rates, all_sources = zip(*trainer.world.gather_readers((rates, sources)), strict=True)
        step.metrics.update(by_rate.means("train", np.array(all_rates)))
        for name, nats, tokens in zip(names, *np.sum(all_sources, axis=0).tolist(), strict=True):
            if tokens:
                step.metrics[f"train/loss_by_source/{name}"] = nats / tokens


def _by_source(batch: Batch, token_losses: np.ndarray, count: int) -> np.ndarray:
    """(2, count): each source's weighted loss, and its maskable tokens."""
    if batch.sources is None:
        return np.zeros((2, count))
    nats = np.bincount(batch.sources[batch.scored.numpy() // batch.tokens.shape[1]], token_losses, count)
    return np.stack([nats, np.bincount(batch.sources, batch.loss_mask.sum(axis=1), count)])

"""SDTT (arXiv 2410.21035) as a task, to compare with `task=distill`. It holds all the logits, and runs on one process.

The teacher takes several steps from a partly masked completion. Each masked position's target is the teacher's
distribution at the step that revealed it, and the loss is the reverse KL. All steps are distilled in one round.
"""

from collections.abc import Sequence

import torch

from mdlm.batch import Batch
from mdlm.core import rng
from mdlm.parallel.model import ParallelModel
from mdlm.training.tasks import Distill, StepOutput


class SDTT(Distill):
    def prepare(self, loader, step):
        self.random = torch.Generator().manual_seed(
            int(rng.generator(loader.seed, "sdtt", step).integers(2**62))
        )
        return super().prepare(loader, step)

    def step(self, model: ParallelModel, batches: Sequence[Batch]) -> StepOutput:
        token_losses = []
        for batch in batches:
            mask = batch.visibility and batch.visibility.dense()
            hidden = model.model(batch.tokens, mask=mask).flatten(0, 1)[batch.scored]
            student = model.model.logits(hidden).log_softmax(-1)
            teacher = self.targets(batch).flatten(0, 1)[batch.scored]
            losses = (student.exp() * (student - teacher)).sum(-1) * batch.weights
            losses.sum().backward()
            token_losses.append(losses.detach())
        count = sum(batch.weights.sum() for batch in batches)
        return StepOutput(torch.cat(token_losses).sum(), count, token_losses)

    def targets(self, batch: Batch) -> torch.Tensor:
        """Reveal a token a step in random order, and keep the teacher's log-probabilities for each."""
        tokens = batch.tokens.clone()
        masked = torch.from_numpy(batch.masked.copy())
        mask = batch.visibility and batch.visibility.dense()
        with self.reference() as teacher:
            targets = torch.zeros(*tokens.shape, teacher.model.vocabulary.size)
            while len(rows := masked.any(dim=1).nonzero()[:, 0]):
                places = masked[rows].float().multinomial(1, generator=self.random)[:, 0]
                hidden = teacher.model(tokens[rows], mask=None if mask is None else mask[rows])
                log_probs = teacher.model.logits(hidden[range(len(rows)), places]).log_softmax(-1)
                targets[rows, places] = log_probs
                tokens[rows, places] = log_probs.exp().multinomial(1, generator=self.random)[:, 0]
                masked[rows, places] = False
        return targets

"""Whether the weights are fit to save. A step's own loss cannot tell, since it is from before the update."""

import math
from collections.abc import Sequence

import torch

from mdlm.batch import Batch
from mdlm.parallel.shards import local
from mdlm.training.trainer import Trainer

_PROBE_MICRO_BATCHES = 4
_MAX_LOSS_RATIO = 2  # to a uniform guess, or to the first step's loss if that was higher
_MAX_WEIGHT_GROWTH = 1000  # of the largest weight, since the last healthy state


class HealthCheck:
    """Runs the first step's micro-batches again, forward and backward. Every rank calls it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.probe: Sequence[Batch] = ()
        self.latest: Sequence[Batch] = ()
        self.first_loss = torch.tensor(math.nan)  # of the probe; NaN if its step was skipped
        self.uniform_loss = math.log(trainer.state.model.plain.vocabulary.size)
        self.healthy_weight = self._largest_weight()

    def note_step(self, batches: Sequence[Batch]) -> None:
        """Keep some micro-batches of the step that has just run, without waiting for the device."""
        self.latest = batches[: max(_PROBE_MICRO_BATCHES, self.trainer.world.dims.pipeline)]
        if not self.probe:
            self.probe = self.latest
            self.first_loss = self._mean_loss(self.probe).where(self.trainer.state.skipped[1] == 0, math.nan)

    def find_problem(self, step: int, nelbo: float | None) -> str | None:
        """Return why the present weights must not be saved, or None."""
        state = self.trainer.state
        if state.skipped_in_a_row > 1:
            return f"the loss or gradient was not finite in {state.skipped_in_a_row} steps in a row"
        if (skipped := int(state.skipped[0])) > step / 2:
            return f"the loss or gradient was not finite in {skipped} of {step} steps"
        if nelbo is not None and not math.isfinite(nelbo):
            return "val/nelbo is not finite"
        largest = self._largest_weight()
        if largest > _MAX_WEIGHT_GROWTH * max(self.healthy_weight, 1):
            return f"a weight has grown to {largest:.3g}"

        first_loss = float(self.first_loss)
        probe = self.probe
        if not math.isfinite(first_loss):  # those batches may be at fault
            probe = self.latest
            first_loss = 0.0
        is_finite = bool(self.trainer.compute_gradients(probe))
        state.optimizer.zero_grad()
        if not is_finite:
            return "the weights give a loss or gradient that is not finite"
        loss = float(self._mean_loss(probe))
        if self.trainer.task.fits_data and loss > _MAX_LOSS_RATIO * max(self.uniform_loss, first_loss):
            return f"the cross-entropy has risen to {loss:,.1f} nats a token, far above a uniform guess"
        self.healthy_weight = largest
        return None

    def _mean_loss(self, batches: Sequence[Batch]) -> torch.Tensor:
        """Return the unweighted mean loss of `batches`, with which the latest backward pass began."""
        world = self.trainer.world
        sums = torch.zeros(2, device=world.device)
        if world.leads:
            for batch, weighted_losses in zip(batches, self.trainer.output.token_losses, strict=False):
                weights = batch.weights.to(world.device, non_blocking=True)
                sums[0] += (weighted_losses.detach() / weights).where(weights != 0, 0).sum()
                sums[1] += (weights != 0).sum()
        total, count = world.sum(sums)
        return total / count.clamp_min(1)

    def _largest_weight(self) -> float:
        """Return the largest absolute weight on any rank. NaN counts as infinite."""
        values = [local(weight.detach()) for weight in self.trainer.state.weights.values()]
        largest = [value.abs().max() for value in values if value.numel()]
        here = torch.stack(largest).max().nan_to_num(math.inf, math.inf).item() if largest else 0.0
        return max(self.trainer.world.gather(here))

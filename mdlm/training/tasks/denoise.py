"""Pretraining and supervised fine-tuning: predict the tokens that the objective has masked."""

from collections.abc import Mapping, Sequence

import torch

from mdlm.batch import Batch
from mdlm.errors import UserError
from mdlm.loss import Loss
from mdlm.parallel.model import ParallelModel
from mdlm.training.tasks.task import StepOutput, Task


class Denoise(Task):
    def __init__(self, loss: Loss) -> None:
        if not isinstance(loss, Loss):
            raise UserError(f"task.loss: {type(loss).__name__} must be a subclass of mdlm.loss.Loss.")
        if isinstance(loss, torch.nn.Module) and any(weight.requires_grad for weight in loss.parameters()):
            raise UserError(
                f"task.loss: {type(loss).__name__} has parameters, which no optimiser would train. "
                "Put them into the model, or make them plain tensors."
            )
        self.loss = loss

    def step(self, model: ParallelModel, batches: Sequence[Batch]) -> StepOutput:
        """The loss is divided by all tokens that could have been masked, which makes it the NELBO of a token."""
        token_losses = model.backward(batches)
        device = model.world.device
        sums = torch.zeros(4, device=device)
        for batch, losses in zip(batches, token_losses, strict=True):
            is_padding = batch.is_eos_padding.to(device, non_blocking=True)
            counts = batch.counts.to(device, non_blocking=True)
            sums += torch.cat([torch.stack([losses.sum(), (losses * is_padding).sum()]), counts])
        loss, padding_loss, tokens, padding_tokens = sums
        extra = {"padding_loss": padding_loss, "padding_tokens": padding_tokens}
        return StepOutput(loss, tokens, token_losses, extra)

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        """For chat, report the loss of the answers without their EOS padding."""
        if not totals["padding_tokens"]:
            return {}
        answer_loss = totals["loss"] - totals["padding_loss"]
        answer_tokens = totals["count"] - totals["padding_tokens"]
        return {"train/loss_without_tail": answer_loss / max(answer_tokens, 1)}

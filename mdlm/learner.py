"""One optimiser step. It never waits for the device: whether to clip or to skip is decided there."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from mdlm.batch import Batch
from mdlm.optim import WeightAverage
from mdlm.parallel.holdings import local
from mdlm.parallel.replica import Replica

_SMOOTHING = 0.98  # the smoothed loss is a mean over about 50 steps


class Learner:
    def __init__(
        self,
        replica: Replica,
        optimizer: torch.optim.Optimizer,
        lr_share: Callable[[int], float],
        grad_clip: float | None = None,
        ema_decay: float | None = None,
    ) -> None:
        self.replica, self.optimizer, self.lr_share = replica, optimizer, lr_share
        self.world = world = replica.world
        self.weights, self.grad_clip = replica.weights, grad_clip or math.inf
        values = {name: local(weight.detach()) for name, weight in self.weights.items()}
        self.average = WeightAverage(values, ema_decay) if ema_decay else None
        self.shares: list[Tensor] = []  # of the last step's loss: for each pass, one for each scored position
        self.peak_lrs = [group["lr"] for group in optimizer.param_groups]
        self.skipped = torch.zeros(2, device=world.device)  # in all, and in a row
        self.smoothed = torch.zeros(2, device=world.device)  # decaying sums of the loss and of its tokens
        self._last = torch.zeros(5, device=world.device)

    def update(self, step: int, batches: Sequence[Batch]) -> None:
        finite = self.backward(batches)
        for group, peak in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak * self.lr_share(step)
        skip = (~finite).float()
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            self.optimizer.found_inf = skip  # type: ignore[attr-defined]
            self.optimizer.step()
        elif finite:  # an optimiser that cannot skip on the device costs a sync
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.skipped = torch.stack([self.skipped[0] + skip, (self.skipped[1] + 1) * skip])
        loss, _, tokens, _, _ = self._last
        decayed = _SMOOTHING * self.smoothed + torch.stack([loss, tokens])
        self.smoothed = torch.where(finite, decayed, self.smoothed)
        if self.average:
            self.average.update(step)

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Leave the clipped gradient of the global batch's loss in `.grad`. Returns whether all is finite.

        Losses are only summed until the one division by all ranks' maskable tokens, so micro-batches and
        ranks of any size count for exactly what they hold.
        """
        world, self.shares = self.world, self.replica.backward(batches)
        with torch.no_grad():
            sums = torch.zeros(5, device=world.device)
            for batch, shares in zip(batches, self.shares, strict=True) if world.leads else ():
                in_tail, counts = (
                    t.to(world.device, non_blocking=True) for t in (batch.in_tail, batch.counts)
                )
                sums[:4] += torch.cat([torch.stack([shares.sum(), (shares * in_tail).sum()]), counts])
            gradients = {name: local(w.grad) for name, w in self.weights.items() if w.grad is not None}
            sums[4] += sum_of_squares(
                [grad for name, grad in gradients.items() if name in self.replica.counted]
            )
            loss, tail_loss, tokens, tail_tokens, squares = world.sum(sums)
            scale = 1 / tokens.clamp_min(1)
            norm = squares.sqrt() * scale
            torch._foreach_mul_(list(gradients.values()), scale * (self.grad_clip / norm).clamp_max(1))
            self._last = torch.stack([loss, tail_loss, tokens, tail_tokens, norm])
            return loss.isfinite() & norm.isfinite()

    def metrics(self) -> dict[str, float]:
        """Of the last step. This waits for the device."""
        loss, tail_loss, tokens, tail_tokens, norm = self._last.tolist()
        metrics = {
            "train/loss": loss / max(tokens, 1),
            "train/loss_smoothed": float(self.smoothed[0] / self.smoothed[1]),
            "train/grad_norm": norm,
            "train/lr": float(self.optimizer.param_groups[0]["lr"]),
            "train/skipped_steps": int(self.skipped[0]),
        }
        if tail_tokens:
            metrics["train/loss_without_tail"] = (loss - tail_loss) / max(tokens - tail_tokens, 1)
        return metrics

    @property
    def skipped_in_a_row(self) -> int:
        return int(self.skipped[1])

    @property
    def final_weights(self) -> dict[str, Tensor]:
        """What validation scores and the user gets."""
        return self.average.averages if self.average else self.weights

    @contextmanager
    def inference(self) -> Iterator[None]:
        with self.average.applied() if self.average else nullcontext(), self.replica.inference():
            yield


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(())
    if tensors[0].is_cpu:  # there `norm` adds up in one long float32 chain, and reads low on large tensors
        return torch.stack([torch.dot(tensor.flatten(), tensor.flatten()) for tensor in tensors]).sum()
    return torch.stack(torch._foreach_norm(tensors)).square().sum()

"""Runs a step's passes through the stages with torch's 1F1B schedule. Only the residual stream travels:
every stage makes the same batches itself."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage as TorchStage
from torch.distributed.pipelining import Schedule1F1B

from mdlm.batch import Batch
from mdlm.parallel.plan import pipeline_rounds
from mdlm.parallel.stage import PipelineStage


class Pipeline(nn.Module):
    """The module that the schedule calls, once for each pass and in their order."""

    def __init__(
        self,
        stage: PipelineStage,
        mesh: DeviceMesh,
        device: torch.device,
        before_backward: Callable[[bool], None],
    ) -> None:
        super().__init__()
        self.stage, self.device, self.before_backward = stage, device, before_backward
        self.group, self.index, self.count = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        self.waiting: deque[Batch] = deque()
        self.token_losses: list[Tensor] = []
        self.shape: tuple[int, ...] = ()  # of a round's streams: (passes, rows, span, dim)
        self.schedule: Schedule1F1B | None = None

    def backward(self, batches: Sequence[Batch]) -> list[Tensor]:
        """On the last stage, returns each pass's shares of the loss."""
        rounds = pipeline_rounds(len(batches), self.count)
        shape = (len(batches) // rounds, *max(map(self.stage.stream_shape, batches)))
        if self.schedule is None or shape != self.shape:
            self.schedule = None  # frees its buffers first
            self.shape, self.schedule = shape, self._schedule(shape)
        self.waiting, self.token_losses, blank = deque(batches), [], torch.zeros(shape[0], device=self.device)
        for _ in range(rounds):
            self.schedule.step(*[blank] * self.stage.is_first, target=blank, return_outputs=False)
        return self.token_losses

    def forward(self, received: Tensor) -> Tensor:
        batch = self.waiting.popleft().to(self.device)
        rows, is_last_pass = len(batch.tokens), not self.waiting
        result = self.stage(batch, None if self.stage.is_first else received[:rows])
        if self.stage.is_last:
            self.token_losses.append(result[1])
            result = result[0][None]
        else:  # the schedule sends one shape, and passes may differ by a row
            result = nn.functional.pad(result, (0, 0, 0, 0, 0, self.shape[1] - rows))
        result.register_hook(lambda _: self.before_backward(is_last_pass))
        return result

    def shares_of(self, batch: Batch) -> list[Tensor]:
        """One pass without gradients. As `backward`, it returns nothing before the last stage."""
        received = None
        if not self.stage.is_first:
            received = torch.empty(self.stage.stream_shape(batch), device=self.device)
            dist.recv(received, group=self.group, group_src=self.index - 1)
        result = self.stage(batch.to(self.device), received)
        if self.stage.is_last:
            return [result[1]]
        dist.send(result.contiguous(), group=self.group, group_dst=self.index + 1)
        return []

    def add_other_end(self, gradient: Tensor) -> None:
        """For a tied embedding, of which the first and the last stage each have a copy."""
        theirs, peer = torch.empty_like(gradient), self.count - 1 - self.index
        moves = [(dist.isend, gradient), (dist.irecv, theirs)]
        for work in dist.batch_isend_irecv(
            [dist.P2POp(*move, group=self.group, group_peer=peer) for move in moves]
        ):
            work.wait()
        gradient += theirs

    def _schedule(self, shape: tuple[int, ...]) -> Schedule1F1B:
        # With examples of what comes and goes, the schedule runs no extra pass to find out.
        stream, one = (torch.empty(size, device="meta") for size in (shape[1:], (1,)))
        takes = one if self.stage.is_first else stream.clone().requires_grad_()
        gives = (one if self.stage.is_last else stream).clone().requires_grad_()
        stage = TorchStage(self, self.index, self.count, self.device, takes, gives, group=self.group)
        return Schedule1F1B(stage, shape[0], loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

"""AdamW through torch's fused kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mdlm.errors import BelowOne, NonNegative, Positive
from mdlm.models import Role
from mdlm.optim.spelling import SharedSpelling


class AdamW(torch.optim.Optimizer):
    # GradScaler's protocol: a step is skipped on the device, with no sync, when `found_inf` holds 1.
    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None

    def __init__(
        self,
        params: list[dict[str, Any]],
        lr: NonNegative,
        weight_decay: NonNegative = 0.0,
        betas: tuple[BelowOne, BelowOne] = (0.9, 0.95),
        eps: Positive = 1e-8,
        decay_embedding: bool = True,
        spelling_lr_scale: NonNegative = 0.0,
        adamw_lr_scale: Positive = 1.0,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps, "fused": True}
        super().__init__(params, defaults)
        self.spelling_lr_scale = spelling_lr_scale
        self.spelling: SharedSpelling | None = None
        for group in self.param_groups:
            if group.get("role") is Role.EMBEDDING and not decay_embedding:
                group["weight_decay"] = 0.0
            if group.get("role", Role.HIDDEN) is not Role.HIDDEN:
                group["lr"] *= adamw_lr_scale

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            self.update(group)

    def update(self, group: dict[str, Any]) -> None:
        local = group["matrices"].local
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {
                    "step": torch.zeros((), device=parameter.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        states = [self.state[parameter] for parameter in parameters]
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=group["fused"],
            found_inf=self.found_inf,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )
        if self.spelling_lr_scale and (head := group.get("head")) is not None:
            self._share_by_spelling(group, head)

    def _share_by_spelling(self, group: dict[str, Any], head: Tensor) -> None:
        matrices = group["matrices"]
        if self.spelling is None:
            (block,) = matrices.blocks(head, head.shape[:1])
            self.spelling = SharedSpelling(group["token_texts"](), range(len(head)), block.rows, head.device)
        state = self.state[head]
        moments = [matrices.local(state[name]) for name in ("exp_avg", "exp_avg_sq")]
        step = state["step"].clamp_min(1)
        beta1, beta2 = group["betas"]
        lr = group["lr"] * self.spelling_lr_scale * (1 - beta2**step).sqrt() / (1 - beta1**step)
        if self.found_inf is not None:
            lr *= 1 - self.found_inf
        direction = self.spelling.direction(moments, group["eps"], matrices.total)
        matrices.local(head).addcmul_(direction, lr, value=-1)

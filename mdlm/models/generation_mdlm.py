"""`generate` for a masked diffusion model in transformers. An export carries this file, which needs only torch."""

import math
from typing import Any

import torch
from torch import Tensor


class UnmaskingSampler:
    """Appends masks to a prompt, and reveals a few of them in each forward pass."""

    config: Any  # `generation` has the context, the block size, the stop ids and an encoder's frame

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        max_new_tokens: int = 64,
        steps: int | None = None,
        temperature: float = 1.0,
        do_sample: bool = True,
        top_k: int | None = None,
        top_p: float = 1.0,
        eos_token_id: int | list[int] | None = None,
        pad_token_id: int | None = None,
        use_cache: bool | None = None,  # unused, like token_type_ids
    ) -> Tensor:
        """Return each prompt with `max_new_tokens` more ids. All after the first stop token are padding.

        By default it reveals one token a step in random order, which is an exact sample of the model. With
        `do_sample=False` or `temperature=0`, it reveals the likeliest tokens, and the surest of them first.
        """
        settings = self.config.generation
        stop_ids = input_ids.new_tensor(settings["stop_ids"] if eos_token_id is None else eos_token_id)
        tokens_per_step = max(1, max_new_tokens / (steps or max_new_tokens or 1))
        choice = {"temperature": temperature * do_sample, "top_k": top_k, "top_p": top_p}
        continuations = []
        for index, prompt in enumerate(input_ids):
            if attention_mask is not None:
                prompt = prompt[attention_mask[index].bool()]
            if frame := settings["frame_ids"]:  # an encoder's start and end token go round the whole text
                prompt = prompt[int(prompt[:1].eq(frame[0]).any()) :]
                prompt = prompt[: len(prompt) - int(prompt[-1:].eq(frame[1]).any())]
            tokens = torch.cat([prompt, prompt.new_full([max_new_tokens], self.config.mask_token_id)])
            new = tokens[len(prompt) :]
            for window in _windows(tokens, settings["block_size"], settings["context"]):
                masks = int((window == self.config.mask_token_id).sum())
                for steps_left in range(math.ceil(masks / tokens_per_step - 1e-9), 0, -1):
                    count = math.ceil(masks / steps_left)
                    self._reveal(window, count, **choice)
                    masks -= count
                if len(stops := torch.isin(new, stop_ids).nonzero()):
                    end = int(stops[0])
                    new[end + 1 :] = int(new[end]) if pad_token_id is None else pad_token_id
                    break
            continuations.append(new)
        return torch.cat([input_ids, torch.stack(continuations)], dim=1)

    def _reveal(self: Any, window: Tensor, count: int, temperature: Any, top_k: Any, top_p: Any) -> None:
        """Run one forward pass, and replace `count` of the window's masks in place."""
        frame = window.new_tensor(self.config.generation["frame_ids"])
        masked = (window == self.config.mask_token_id).nonzero()[:, 0]
        logits = (
            self(torch.cat([frame[:1], window, frame[1:]])[None]).logits[0, masked + len(frame[:1])].float()
        )
        logits[:, self.config.mask_token_id : self.config.mask_token_id + 1] = -math.inf
        if not temperature:
            confidence, tokens = logits.softmax(-1).max(-1)
            chosen = confidence.argsort(descending=True, stable=True)[:count]
            window[masked[chosen]] = tokens[chosen]
            return
        chosen = torch.randperm(len(masked), device=masked.device)[:count]
        ranked, tokens = (logits[chosen] / temperature).sort(descending=True)
        probabilities = ranked[:, : top_k or None].softmax(-1)
        probabilities *= probabilities.cumsum(-1) - probabilities < top_p
        window[masked[chosen]] = tokens.gather(1, probabilities.multinomial(1))[:, 0]


def _windows(tokens: Tensor, block_size: int | None, context: int) -> list[Tensor]:
    """Return views of `tokens` to fill in turn. Each ends one block, or half a context, after the one before."""
    stride = min(block_size or (len(tokens) if len(tokens) <= context else context // 2), context) or 1
    ends = range(stride, len(tokens) + stride, stride)
    return [tokens[max(0, math.ceil((end - context) / stride) * stride) : end] for end in ends]

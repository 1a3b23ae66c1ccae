"""The logit shift: weights that were trained to predict the next token answer one position early."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mdlm.batch import Visibility
from mdlm.models.attention import Mask


def predecessors(positions: Tensor, mask: Mask | Visibility) -> Tensor:
    """(rows, length) positions to the slot whose output predicts each token: the token before it that it sees.

    In [noisy ; clean], that is the clean copy for a block's first token. The first token of a row or of a
    document has none, and takes its own output. So does the first of a pass that continues from a cache,
    which must therefore start one token early.
    """
    rows, length = positions.shape
    row, slot = (torch.arange(size, device=positions.device) for size in (rows, length))

    def sees(key: Tensor) -> Tensor | bool:
        if isinstance(mask, Visibility):
            return mask.sees(row[:, None], slot, key)
        if isinstance(mask, BlockMask):
            return mask.mask_mod(row[:, None], row[:, None], slot, key)
        return mask is None or mask.expand(rows, 1, length, -1)[row[:, None], 0, slot, key]

    before, clean, wanted = (slot - 1).clamp(min=0), (slot - 1 + length // 2) % length, positions - 1
    source = torch.where((positions[:, clean] == wanted) & sees(clean), clean, slot)
    # A cache holds keys by position, which without one is the slot too.
    return torch.where((positions[:, before] == wanted) & sees(wanted.clamp(min=0)), before, source)

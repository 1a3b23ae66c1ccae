"""The rules behind every `auto` of a run, as plain arithmetic. docs/configuration.md#recipeauto gives their reasons."""

import math
from dataclasses import dataclass

WIDTHS = (96, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
# Twice Chinchilla's 20: masked diffusion's compute-optimal model is about half as large (Nie et al., arXiv 2410.18514).
TOKENS_PER_PARAMETER = 40
MAX_EPOCHS = 16  # repeats are worth little past this (Muennighoff et al., arXiv 2305.16264)
FINE_TUNING_EPOCHS = 4
LORA_LR_FACTOR = 15
ADAPTATION_LR_FACTOR = 3  # an autoregressive model has further to go than one that denoises

# For a new BPE. experiments/speedrun measures the first two, and experiments/muon the third.
SPELLING_LR_SCALE = 0.5
MUON_EMBEDDING_LR_SCALE = 2.0
ADAMW_EMBEDDING_LR_SCALE = 8.0  # more, since AdamW's hidden matrices take a lower learning rate


# The edges of the sweep in experiments/learning_rate. Past them the fitted exponents are not trusted.
SWEPT_WIDTHS = (64, 256)
SWEPT_STEPS = (600, 4000)
LARGEST_SWEPT_BATCH = 4096  # tokens
LARGE_BATCH_EXPONENT = 0.25  # Muon's fitted one, and below the usual 0.5
LONG_RUN_EXPONENT = -0.32  # Bjorck et al., arXiv 2409.19913


@dataclass(frozen=True)
class LearningRateRule:
    """A power law in width, batch size and steps."""

    base: float  # at width 128, 2,048 tokens a batch and 1,000 steps
    width_exponent: float
    batch_exponent: float
    steps_exponent: float
    # Past the sweep, this keeps an update's spectral norm the same (Yang et al., arXiv 2310.17813).
    wide_exponent: float

    def __call__(self, width: int, batch_tokens: int, steps: int) -> float:
        lr = self.base * (_clamped(width, SWEPT_WIDTHS) / 128) ** self.width_exponent
        lr *= (min(batch_tokens, LARGEST_SWEPT_BATCH) / 2048) ** self.batch_exponent
        lr *= (_clamped(steps, SWEPT_STEPS) / 1000) ** self.steps_exponent
        lr *= max(width / max(SWEPT_WIDTHS), 1) ** self.wide_exponent
        lr *= max(batch_tokens / LARGEST_SWEPT_BATCH, 1) ** LARGE_BATCH_EXPONENT
        lr *= max(steps / max(SWEPT_STEPS), 1) ** LONG_RUN_EXPONENT
        return two_digits(lr)


MUON = LearningRateRule(
    0.0035, width_exponent=-1.43, batch_exponent=0.25, steps_exponent=0.22, wide_exponent=-0.5
)
ADAMW = LearningRateRule(
    0.0012, width_exponent=-1.26, batch_exponent=0.5, steps_exponent=0.33, wide_exponent=-1
)


def fine_tuning_lr(width: int) -> float:
    """Return the learning rate for weights that have been trained before. experiments/adaptation measures it."""
    return 0.05 / width


def post_training_lr(width: int) -> float:
    """Return the learning rate of GRPO and DPO. experiments/post_training measures it."""
    return 3e-4 * (width / 128) ** -1.5


def token_budget(corpus_tokens: int) -> int:
    """Return 16 epochs of a corpus of up to 10M tokens, and fewer of larger ones, down to 1 from 10B."""
    epochs = MAX_EPOCHS * (corpus_tokens / 1e7) ** -0.4
    return int(corpus_tokens * min(max(epochs, 1), MAX_EPOCHS))


def width_for(parameters: float, layers: int | None = None) -> int:
    """Return the width at which the layers hold about this many parameters."""

    def error(width: int) -> float:
        return abs(math.log(12 * width**2 * (layers or layers_for(width)) / parameters))

    return min(WIDTHS, key=error)


def layers_for(width: int) -> int:
    return 3 if width < 128 else max(4, width // 64)


def heads_for(width: int, kv_heads: int = 1) -> int:
    """Return the number of heads whose even size is nearest to 64, or to 32 in a narrow model."""
    wanted = width / (32 if width < 256 else 64)
    possible = [heads for heads in range(kv_heads, width + 1, kv_heads) if width % (2 * heads) == 0]
    return min(possible, key=lambda heads: abs(math.log(heads / wanted)), default=kv_heads)


def mlp_width_for(width: int) -> int:
    return 64 * math.ceil(8 / 3 * width / 64)


def embedding_std_for(width: int) -> float:
    """Return the standard deviation at which a tied head's first logits have the same size at every width."""
    return two_digits(0.8 / math.sqrt(width))


def seq_len_for(width: int) -> int:
    return min(max(_nearest_power_of_two(width), 128), 2048)


def seq_len_for_chat(longest: int, context: int | None) -> int:
    """Return a length that holds the longest conversation, up to the model's context or 4,096 if that is more."""
    return min(128 * math.ceil(longest / 128), max(context or 0, 4096))


def batch_size_for(run_tokens: int, seq_len: int) -> int:
    """Return the sequences in a batch of 2,048 tokens for a run of 5M, which grows to 262,144 for a run of 10B."""
    batch_tokens = min(2048 * (run_tokens / 5e6) ** (2 / 3), 2**22)
    return max(8, _nearest_power_of_two(batch_tokens / seq_len))


def warmup_steps_for(steps: int) -> int:
    return min(round(0.05 * steps), 2000)


def rope_theta_for(seq_len: int) -> float:
    """Return 100 at 128 tokens. From 1,024 on, it follows the lower bound of Men et al. (arXiv 2405.14591)."""
    return two_digits(100 * (max(seq_len, 128) / 128) ** 1.75)


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _clamped(value: int, edges: tuple[int, int]) -> int:
    return min(max(value, edges[0]), edges[1])


def _nearest_power_of_two(value: float) -> int:
    return 2 ** round(math.log2(max(value, 1)))

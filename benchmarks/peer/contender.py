"""One trainer in a process of its own. It takes a step whenever compare.py writes a line, and answers in JSON."""

import functools
import json
import math
import resource
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd.profiler_util import FunctionEvent

VOCABULARY, WIDTH, LAYERS, HEADS, MLP = 49_152, 512, 6, 8, 1408
ANSWER = "answer "
_STEPS = 1000  # more than are ever asked for
_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1, "aten::baddbmm": 1}
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"


def on_request(step: Callable) -> Callable:
    def wrapped(*args, **kwargs):
        request = sys.stdin.readline().strip()
        if not request:
            sys.exit()
        if request == "profile":
            with torch.profiler.profile(record_shapes=True) as profile:
                start = time.perf_counter()
                result = step(*args, **kwargs)
                answer = {"seconds": time.perf_counter() - start}
            answer |= work_done(profile.events())
        else:
            start = time.perf_counter()
            result = step(*args, **kwargs)
            answer = {"seconds": time.perf_counter() - start}
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        print(f"\n{ANSWER}{json.dumps(answer | {'memory': resident})}", flush=True)
        return result

    return wrapped


def work_done(events: list[FunctionEvent]) -> dict:
    """Operations and seconds in the products that really ran, from their operands' shapes."""
    flops, seconds = Counter(), Counter()
    for event in events:
        if (count := _flops(event)) and not (event.cpu_parent and _flops(event.cpu_parent)):
            flops[_kind(event)] += count
            seconds[_kind(event)] += event.cpu_time_total / 1e6
    return {"flops": flops, "product_seconds": seconds}


def _flops(event: FunctionEvent) -> int:
    if event.name in _PRODUCTS:
        left, right = event.input_shapes[_PRODUCTS[event.name] :][:2]
        return 2 * math.prod(left) * right[-1]
    if event.name.startswith(_ATTENTION):  # two products forward; five backward, with the scores formed again
        queries, keys = event.input_shapes[1:3]
        return (10 if event.name.endswith("backward") else 4) * math.prod(queries) * keys[2]
    return 0


def _kind(event: FunctionEvent) -> str:
    parent = event
    while parent := parent.cpu_parent:
        if parent.name.startswith("Optimizer.step"):
            return "Newton-Schulz"
    if any(VOCABULARY in shape for shape in event.input_shapes):
        return "head"
    return "attention" if event.name.startswith(_ATTENTION) or "bmm" in event.name else "layers"


def mdlm(rows: int, length: int, precision: str) -> None:
    from mdlm.training.trainer import Trainer

    Trainer.update = on_request(Trainer.update)
    sys.argv[1:] = f"""model=small masking=linear hardware=cpu hardware.precision={precision} timed={_STEPS}
        data.vocab_size={VOCABULARY} trainer.batch_size={rows} trainer.seq_len={length}""".split()
    runpy.run_module("mdlm.bench", run_name="__main__", alter_sys=True)


def torchdiff(rows: int, length: int, precision: str, compiled: bool = False) -> None:
    if precision == "fp32":  # no flag turns its bf16 off, and emulated bf16 is ten times slower
        torch.autocast = functools.partial(torch.autocast, enabled=False)
    from torchdiff import train

    # The whole model, as TorchDiff compiles it on a GPU.
    prepared, step = functools.cache(torch.compile) if compiled else lambda model: model, train.train_step
    train.train_step = on_request(lambda model, *args, **kwargs: step(prepared(model), *args, **kwargs))
    sys.argv[1:] = f"""--mode bench --synthetic_bench --no_compile --d {WIDTH} --layers_per_block {LAYERS}
        --num_heads {HEADS} --head_dim {WIDTH // HEADS} --mlp_hidden_dim {MLP} --diff_blocks_num 1 --canvas_size 0
        --batch_size {rows} --seq_len {length} --bench_warmup 1 --bench_steps {_STEPS}""".split()
    train.main()


def transformers(rows: int, length: int, precision: str) -> None:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        intermediate_size=3 * MLP // 2,  # two matrices with the weights of SwiGLU's three
        max_position_embeddings=length,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model = BertForMaskedLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    @on_request
    def step() -> None:
        tokens = torch.randint(VOCABULARY - 1, (rows, length))
        masked = torch.rand(rows, length) < torch.rand(rows, 1)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(
                tokens.masked_fill(masked, VOCABULARY - 1), labels=tokens.masked_fill(~masked, -100)
            ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(_STEPS):
        step()


CONTENDERS = {
    "mdlm": mdlm,
    "torchdiff": torchdiff,
    "torchdiff-compiled": functools.partial(torchdiff, compiled=True),
    "transformers": transformers,
}

if __name__ == "__main__":
    name, rows, length, precision = sys.argv[1:]
    CONTENDERS[name](int(rows), int(length), precision)

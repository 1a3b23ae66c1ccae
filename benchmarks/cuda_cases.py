"""The short runs that together take every CUDA path. `gpu_check` runs them on GPUs, and `rehearse_cuda` on a stub."""

import contextlib
import json
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEPS = 6
SMALL_RUN = f"""recipe=shakespeare model.dim=128 model.layers=2 model.heads=4 model.kv_heads=2 model.ff_dim=384
    trainer.steps={STEPS} trainer.batch_size=8 trainer.seq_len=256 trainer.eval_tokens=4096 trainer.eval_draws=1
    trainer.sample_length=8 optimizer.lr=0.002 lr_schedule.warmup_steps=2"""
COMPILED = "hardware.compile=true"
FLOAT8 = "hardware.precision=float8"


@dataclass(frozen=True)
class Case:
    name: str
    hardware: str  # keys that change how the run goes, and not what it learns
    learning: str = ""
    gpus: int = 1
    capability: int = 80  # of the preset's GPU

    def keys(self, hardware: str | None = None) -> list[str]:
        """Return train's keys, for a working folder that `write_inputs` has filled."""
        return f"{SMALL_RUN} {self.learning} {hardware or self.hardware}".split()


# The most used paths come first.
CASES = [
    Case("cuda_graphs", f"hardware=a100 {COMPILED}"),
    Case("block", "hardware=a100", "objective=block"),
    Case("fsdp", f"hardware=a100x4 hardware.processes=2 {COMPILED}", "objective=block", gpus=2),
    Case("autoregressive", f"hardware=a10g {COMPILED}", "objective=autoregressive", capability=86),
    Case("packed_chat", "hardware=h200", "data.path=chat.jsonl data.pack_conversations=true", capability=90),
    Case("float8", f"hardware=h100 {FLOAT8} {COMPILED}", capability=90),
    Case(
        "annealed_documents",
        "hardware=rtx6000 hardware.activation_checkpoint=full",
        r"objective=annealed objective.anneal_steps=3 data.isolate_documents=true data.separator='\n\n'",
        capability=120,
    ),
    Case(
        "dense_masks",
        "hardware=gpu hardware.precision=fp32 hardware.attention=sdpa hardware.deterministic=true",
        "objective=block optimizer=adamw trainer.ema_decay=0.5",
    ),
    Case(
        "masked_graphs", "hardware=a100 hardware.cuda_graphs=true hardware.sdpa=efficient", "objective=block"
    ),
    Case(
        "hsdp",
        "hardware=h100x8 hardware.processes=4 hardware.mesh.replicate=2",
        "optimizer.spelling_lr_scale=0.5",
        gpus=4,
        capability=90,
    ),
    Case("tensor", f"hardware=a100x8 hardware.processes=2 hardware.mesh.tensor=2 {COMPILED}", gpus=2),
    Case("context", "hardware=gpu hardware.processes=2 hardware.mesh.context=2", "objective=block", gpus=2),
    Case(
        "float8_gather",
        f"hardware=h100x8 hardware.processes=2 {FLOAT8} hardware.float8.all_gather=true",
        "optimizer=normuon_adamw",
        gpus=2,
        capability=90,
    ),
    Case("pipeline", "hardware=gpu hardware.processes=2 hardware.mesh.pipeline=2", gpus=2),
    Case(
        "async_tensor",
        f"hardware=h100x8 hardware.processes=2 hardware.mesh.tensor=2 hardware.async_tensor=true {COMPILED}",
        gpus=2,
        capability=90,
    ),
]
# Commands that use the model of the case `block`.
USES = {
    "sample": "-m mdlm.sample checkpoint=block length=32",
    "evaluate": "-m mdlm.evaluate checkpoint=block data.path=bundled:tinyshakespeare draws=1",
}

_PROMPTS = "init_from=block data.path=chat.jsonl task.length=8"
_GRPO = (
    f"recipe=grpo {_PROMPTS} task.reward=benchmarks.cuda_cases.alternating task.group_size=2 task.beta=0.1"
)
_FSDP = "hardware=a100x4 hardware.processes=2"
# Runs that start from the model of the case `block`, or from a tiny encoder. They must run, and are not compared.
FINE_TUNINGS = [
    Case("lora", f"hardware=a100 {COMPILED}", "recipe=sft init_from=block adapter=lora data.path=chat.jsonl"),
    Case("encoder", _FSDP, "recipe=sft init_from=bert data.path=chat.jsonl trainer.seq_len=64", gpus=2),
    Case("grpo", "hardware=a100", _GRPO),
    Case("grpo_lora", _FSDP, f"{_GRPO} adapter=lora", gpus=2),
    Case("dpo", _FSDP, "recipe=dpo init_from=block data.path=pairs.jsonl", gpus=2),
    Case("distill", "hardware=a100", f"recipe=distill {_PROMPTS} adapter=lora"),
]


def fine_tuning_command(case: Case) -> list[str]:
    size = "trainer.steps=2 trainer.batch_size=4 trainer.eval_tokens=256 trainer.eval_draws=1"
    return f"-m mdlm.train {case.learning} {case.hardware} {size} run_dir={case.name}".split()


def alternating(completions: list[str]) -> list[float]:
    """A reward that differs within each group, whatever the completions are."""
    return [number % 2 for number in range(len(completions))]


def write_inputs(folder: Path) -> None:
    import transformers

    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"0123456789",
        *(f"##{digit}" for digit in range(10)),
    ]
    transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)}).save_pretrained(
        folder / "bert"
    )
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **shape)).save_pretrained(
        folder / "bert"
    )
    pairs = [
        {"prompt": f"{number} squared is", "chosen": f" {number**2}", "rejected": " 0"}
        for number in range(1, 40)
    ]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    with (folder / "chat.jsonl").open("w") as file:
        for number in range(200):
            question = {"role": "user", "content": f"What is {number} squared?"}
            answer = {"role": "assistant", "content": f"It is {number**2}."}
            print(json.dumps({"messages": [question, answer]}), file=file)


def run(command: list[str], folder: Path, seconds: float, **variables: str) -> str:
    """Return a command's output. If it fails or is late, raise an error with the output's end."""
    paths = [str(ROOT), *filter(None, [variables.pop("PYTHONPATH", None), os.environ.get("PYTHONPATH")])]
    variables |= {
        "HF_HUB_OFFLINE": "1",
        "MDLM_CACHE": str(folder / "cache"),
        "PYTHONPATH": os.pathsep.join(paths),
    }
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"still running after {seconds:.0f} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)}\n{output[-4000:]}")
    return output


def check_no_fallback(output: str) -> None:
    """A run that drops a kernel only warns, and would pass for a test of that kernel."""
    for line in output.splitlines():
        if "does not work here" in line:
            raise AssertionError(line)

"""Run every CUDA path over a stub driver, with a cold compile cache: python -m benchmarks.rehearse_cuda

`--stub` is a script that starts Python with torch's CUDA build over a driver that computes nothing, and that prints
`NULL {counts}` after each optimiser step. So this finds crashes, syncs and wasted launches, and never values or speed.
"""

import argparse
import functools
import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.cuda_cases import (
    CASES,
    FINE_TUNINGS,
    ROOT,
    SMALL_RUN,
    STEPS,
    USES,
    Case,
    check_no_fallback,
    fine_tuning_command,
    run,
    write_inputs,
)

TIMEOUT = 1200
# These exchange shapes or addresses as values, and the stub reads every value as 0.
NEED_VALUES = ("pipeline", "async_tensor")
# The whole run would be compiled; so few steps would not repay it.
LOCAL_SLM388 = f"""data.path=shards data.tokenizer=null hardware.compile=true trainer.steps={STEPS}
    trainer.eval_tokens=65536"""
MOST_LAUNCHES, MOST_UNALIGNED = 5000, 0.01


class Rehearsal:
    def __init__(self, stub: Path, folder: Path, torch_version: str) -> None:
        self.stub, self.folder, self.torch_version = stub, folder, torch_version

    def checks(self) -> dict[str, Callable[[], str]]:
        checks = {
            case.name: functools.partial(self.train, case) for case in CASES if case.name not in NEED_VALUES
        }
        checks |= {name: functools.partial(self.use, command) for name, command in USES.items()}
        checks |= {case.name: functools.partial(self.fine_tune, case) for case in FINE_TUNINGS}
        return checks | {"two_nodes": self.two_nodes, "slm388": self.slm388, "headline": self.headline}

    def train(self, case: Case) -> str:
        keys = [*case.keys(), f"run_dir={case.name}"]
        return describe(steady_step(self.python(["-m", "mdlm.train", *keys], case.gpus, case.capability)))

    def fine_tune(self, case: Case) -> str:
        self.python(fine_tuning_command(case), case.gpus)
        return "ran"

    def use(self, command: str) -> str:
        self.python([*command.split(), "device=cuda"])
        return "ran"

    def two_nodes(self) -> str:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]

        def node(rank: int) -> str:
            launcher = f"--nnodes 2 --nproc-per-node 1 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
            keys = f"{SMALL_RUN} hardware=a100x64 hardware.nodes=2 hardware.processes=1 run_dir=two_nodes"
            return self.python(f"-m torch.distributed.run {launcher} -m mdlm.train {keys}".split())

        with ThreadPoolExecutor(2) as pool:
            first, _ = pool.map(node, range(2))
        return describe(steady_step(first))

    def slm388(self) -> str:
        keys = f"hardware=h100 recipe=slm388 {LOCAL_SLM388} run_dir=slm388"
        counts = steady_step(self.python(["-m", "mdlm.train", *keys.split()], capability=90))
        if (
            counts["launches"] >= MOST_LAUNCHES
            or counts["odd_gflop"] >= MOST_UNALIGNED * counts["gemm_gflop"]
        ):
            raise AssertionError(describe(counts))
        return describe(counts)

    def headline(self) -> str:
        keys = f"hardware=a100x4 optimizer=muon_adamw recipe=slm388 {LOCAL_SLM388} run_dir=headline"
        output = self.python(["-m", "mdlm.train", *keys.split()], gpus=4)
        if "val/nelbo" not in (self.folder / "headline/metrics.jsonl").read_text():
            raise AssertionError("it did not validate")
        if not list(self.folder.glob("headline/checkpoints/step_*")):
            raise AssertionError("it saved no checkpoint")
        return describe(steady_step(output))

    def python(self, arguments: list[str], gpus: int = 1, capability: int = 80) -> str:
        variables = {"NULL_GPUS": str(gpus), "NULL_SM": str(capability), "NULL_TORCH": self.torch_version}
        output = run([sys.executable, str(self.stub), *arguments], self.folder, TIMEOUT, **variables)
        check_no_fallback(output)
        return output


def steady_step(output: str) -> dict[str, int]:
    """Return the counts of the last step but one, which neither compiles, logs nor changes shape."""
    steps = [json.loads(line.partition("NULL ")[2]) for line in output.splitlines() if "NULL {" in line]
    counts = steps[STEPS - 2]
    if counts["syncs"]:  # recording a CUDA graph again shows here too
        raise AssertionError(describe(counts))
    return counts


def describe(counts: dict[str, int]) -> str:
    return (
        f"a step has {counts['launches']:,} launches, {counts['syncs']} syncs and {counts['graphs']} graph replays; "
        f"{counts['odd_gflop']:,} of {counts['gemm_gflop']:,} GFLOP are unaligned"
    )


def write_shards(folder: Path) -> None:
    for source in ("fineweb-edu", "dclm", "sft"):
        (folder / "shards" / source).mkdir(parents=True)
        tokens = np.random.default_rng(list(source.encode())).integers(49_151, size=2**22, dtype=np.uint16)
        np.save(folder / "shards" / source / "tokens.npy", tokens)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the checks to run; all by default")
    parser.add_argument("--stub", type=Path, default=ROOT.parent / "shared/null_cuda/run")
    parser.add_argument("--torch", nargs="+", default=["2.13.0", "2.11.0"])
    options = parser.parse_args()
    if not options.stub.is_file():
        print(f"Skipped: there is no stub driver at {options.stub}.")
        return 0
    failures = 0
    for version in options.torch:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder))
            write_shards(Path(folder))
            checks = Rehearsal(options.stub.resolve(), Path(folder), version).checks()
            for name in options.names or checks:
                start = time.monotonic()
                try:
                    verdict = f"ok      torch {version}, {name}: {checks[name]()}"
                except (AssertionError, RuntimeError, TimeoutError) as error:
                    verdict = f"FAILED  torch {version}, {name}: {error}"
                    failures += 1
                print(f"{verdict} ({time.monotonic() - start:.0f} s)", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

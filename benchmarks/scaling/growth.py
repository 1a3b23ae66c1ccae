"""How a step's time and memory grow at ten times the batch, the length and the vocabulary."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "model.dim=256 model.layers=2 model.heads=4 model.ff_dim=704"
COMMON = "hardware=cpu hardware.compile=false masking=linear warmup=2 timed=3"
SIZES = {  # batch size, sequence length, vocabulary size
    "base": (8, 256, 4096),
    "10 × batch": (80, 256, 4096),
    "10 × length": (8, 2560, 4096),
    "10 × vocabulary": (8, 256, 40960),
}


def bench(batch_size: int, length: int, vocabulary: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        keys = f"{MODEL} {COMMON} trainer.batch_size={batch_size} trainer.seq_len={length} data.vocab_size={vocabulary}"
        line = [sys.executable, "-m", "mdlm.bench", *keys.split(), "output=bench.json"]
        subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        result = json.loads(Path(folder, "bench.json").read_text())
    # Forward and backward: the layers' matrices, attention, and the head at half of the positions.
    flops = (
        batch_size
        * length
        * (6 * 2 * (4 * 256**2 + 3 * 256 * 704) + 12 * 2 * 256 * length + 3 * 256 * vocabulary)
    )
    return {
        "seconds": batch_size * length / result["tokens_per_s"],
        "flops": flops,
        "memory": result["peak_memory_bytes"],
    }


def main() -> None:
    results = {name: bench(*size) for name, size in SIZES.items()}
    for name, result in results.items():
        time, flops = (result[key] / results["base"][key] for key in ("seconds", "flops"))
        print(
            f"{name:16}{result['seconds']:6.2f} s  {time:5.1f}× the time  {flops:5.1f}× the arithmetic"
            f"  {result['memory'] / 2**30:.2f} GiB"
        )


if __name__ == "__main__":
    main()

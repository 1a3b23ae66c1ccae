"""A run as its user sees it."""

import json
import math
import re
import subprocess
import sys
import time
import zipfile
from collections import Counter

import pytest
import torch
import yaml

import mdlm
from mdlm.errors import UserError
from mdlm.interop.release import write_release
from mdlm.parallel import devices
from mdlm.parallel.world import DistContext
from mdlm.tracking import ThroughputMeter, read_metrics
from mdlm.training import fit
from tests.toys import ROOT, arguments, environment, spec_of, train

pytestmark = pytest.mark.slow

METRICS = """step tokens train/loss train/grad_norm train/lr val/nelbo val/nelbo_stderr val/bits_per_byte
    perf/tokens_per_s perf/mfu perf/peak_memory_bytes data/seq_len data/batch_size data/share/general"""


def test_the_wheel_trains_from_any_folder_and_fills_the_run_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path)]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (tmp_path / "work").mkdir()
    keys = arguments(
        "trainer.steps=7", "trainer.log_every=3", "trainer.prompts=[ROMEO]", "trainer.sample_length=5"
    )
    done = subprocess.run(
        [sys.executable, "-m", "mdlm.train", *keys],
        cwd=tmp_path / "work",
        env=environment(PYTHONPATH=str(tmp_path / "site")),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for expected in (
        "data.path=",
        "parameters",
        "chunked loss",
        r"step 3/7  loss .* tokens/s  MFU .* left",
        "ROMEO",
    ):
        assert re.search(expected, done.stdout)
    (run,) = (tmp_path / "work").glob("*/*")
    assert [record["step"] for record in read_metrics(run)] == [3, 6, 7]
    assert set(METRICS.split()) <= read_metrics(run)[-1].keys()
    assert read_metrics(run)[-1]["tokens"] == 7 * 6 * 16
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["steps"] == 7
    assert (
        json.loads((run / "run.json").read_text())["starts"][0]["git_commit"] is None
    )  # so not the checkout
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (run / "samples" / "step_00000007.txt").read_text().startswith("ROMEO")
    assert mdlm.load(run).logits(torch.zeros(1, 4, dtype=torch.long)).shape == (1, 4, 257)


@pytest.mark.parametrize("objective", ["mdlm", "block", "autoregressive"])
def test_a_model_learns_what_only_context_can_tell(tmp_path, objective):
    text = "the quick brown fox jumps. " * 300
    (tmp_path / "text.txt").write_text(text)
    keys = "model.dim=32 trainer.steps=150 trainer.log_every=150 trainer.batch_size=8 optimizer.lr=0.02"
    block = ["objective.block_size=4"] if objective == "block" else []
    nelbo = train(
        tmp_path / "run",
        f"data.path={tmp_path / 'text.txt'}",
        "data.allow_overlap=true",
        f"objective={objective}",
        *keys.split(),
        *block,
    )
    unigram = -sum(n / len(text) * math.log(n / len(text)) for n in Counter(text).values())
    assert nelbo["nelbo"] < 0.4 * unigram


def test_validation_is_the_same_whatever_the_knobs(tmp_path):
    train(tmp_path / "base")
    arms = [
        "seed=3",
        "masking=clipped",
        "weighting=unweighted",
        "optimizer=adamw",
        "hardware.micro_batch_size=1",
    ]
    bounds = [
        train(tmp_path / arm, arm, f"init_from={tmp_path / 'base'}", "optimizer.lr=0")["nelbo"]
        for arm in arms
    ]
    assert bounds == pytest.approx([read_metrics(tmp_path / "base")[-1]["val/nelbo"]] * len(arms), rel=1e-6)


def test_validation_and_the_final_model_hold_the_average(tmp_path):
    averaged = train(tmp_path / "a", "trainer.ema_decay=0.9")["nelbo"]
    assert averaged != pytest.approx(train(tmp_path / "plain")["nelbo"], rel=1e-4)
    assert (
        train(tmp_path / "b", f"init_from={tmp_path / 'a' / 'model'}", "optimizer.lr=0")["nelbo"] == averaged
    )


def test_epochs_replace_the_recipes_steps(tmp_path):
    (tmp_path / "text.txt").write_text("x" * (16 * 6 * 5 - 1))  # and an end token
    text = tmp_path / "text.txt"
    (tmp_path / "held.txt").write_text("y" * 50)
    train(tmp_path / "run", f"data.path={text}", f"data.val_path={tmp_path / 'held.txt'}", "trainer.epochs=2")
    assert read_metrics(tmp_path / "run")[-1]["step"] == 10


@pytest.mark.parametrize(
    "keys",
    [
        "shards_nanogpt data.vocab_size=50257",
        "shards_llmc/gpt2 data.vocab_size=50257",
        "shards_megatron/meg-gpt2-openwebtext_text_document.bin data.vocab_size=5000 data.isolate_documents=true",
        "shards_datatrove/llama3 data.vocab_size=128256",
        "shards_olmo/gpt2 data.vocab_size=50257 data.mask_id=50256",
        "shards_olmo/minimal_data.npy data.vocab_size=51",
        "c4_sample/data.jsonl",
        *(
            f"chat/{name} trainer.seq_len=256"
            for name in ("messages.jsonl", "self_instruct.jsonl", "alpaca.json")
        ),
        *(f"chat/{name} trainer.seq_len=256" for name in ("sharegpt.json", "sharegpt_tools.json")),
    ],
)
def test_a_few_steps_train_on_each_kind_of_public_file(shared_data, tmp_path, keys):
    path, *keys = keys.split()
    train(tmp_path, f"data.path={shared_data / path}", "trainer.steps=4", "trainer.eval_tokens=2048", *keys)
    first, last = read_metrics(tmp_path)[0], read_metrics(tmp_path)[-1]
    assert first["train/grad_norm"] > 0
    assert 0 < last["val/nelbo"] < math.log(mdlm.load(tmp_path).vocab_size) + 0.02
    assert ("data/share/sft" in last) == path.startswith("chat")


def test_chat_losses_are_also_given_without_the_tail(tmp_path):
    (tmp_path / "chat.json").write_text(
        json.dumps([{"instruction": f"{n}?", "output": f"{n * 7919}"} for n in range(99)])
    )
    keys = "trainer.seq_len=64 data.answer_tail=30 trainer.steps=40 optimizer.lr=0.02 trainer.log_every=40"
    train(tmp_path / "run", f"data.path={tmp_path / 'chat.json'}", *keys.split())
    last = read_metrics(tmp_path / "run")[-1]
    # End tokens are soon learned, and flatter the loss.
    assert last["train/loss_without_tail"] > 2 * last["train/loss"]
    assert last["val/nelbo"] > 2 * last["val/nelbo_with_tail"]
    write_release(tmp_path / "run" / "model", tmp_path / "release", torch.float32)
    assert "chat=true" in (tmp_path / "release" / "README.md").read_text(encoding="utf-8")


def test_bench_writes_its_figures(tmp_path):
    keys = """model.dim=16 model.layers=2 model.heads=2 model.ff_dim=22 trainer.seq_len=16 trainer.batch_size=6
        model=tiny data.vocab_size=1000 hardware=cpu hardware.precision=fp32 hardware.compile=false"""
    line = [sys.executable, "-m", "mdlm", "bench", *keys.split()]
    line += ["output=out.json", "trainer.steps=5", "data.isolate_documents=true"]
    done = subprocess.run(line, cwd=tmp_path, env=environment(), check=True, capture_output=True, text=True)
    assert "no effect: trainer.steps, data.isolate_documents." in " ".join(done.stderr.split())
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["parameters"] == 1001 * 16 + 16 + 2 * (4 * 16 * 16 + 3 * 16 * 22 + 2 * 16 + 2 * 8)
    assert min(result["tokens_per_s"], result["mfu"], result["peak_memory_bytes"]) > 0
    assert [file.name for file in tmp_path.iterdir()] == ["out.json"]


def test_the_flops_behind_mfu_are_torchs_count():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = spec_of("model.kv_heads=1").meta_model.to_empty(device="cpu")
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(torch.zeros(3, 16, dtype=torch.long)).sum().backward()
    assert model.flops_per_token(16) * 48 == counter.get_total_flops()


def test_mfu_is_true_or_absent_however_the_process_is_held_up(monkeypatch):
    cpu, spec = torch.device("cpu"), spec_of()
    calm = devices.peak_flops.__wrapped__(cpu, torch.float32)
    product = torch.Tensor.__matmul__
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: time.sleep(0.2) or product(a, b))
    assert devices.peak_flops.__wrapped__(cpu, torch.float32) > calm / 3

    meter = ThroughputMeter(spec.meta_model, spec.stream, DistContext(cpu), torch.float32)
    meter.peak_flops, meter.flops = 1, 1e9
    assert "perf/mfu" not in meter.read()


def test_running_out_of_memory_names_the_key():
    with pytest.raises(UserError, match=r"hardware\.micro_batch_size"), fit.explain_exhaustion():
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_gpu_check_claims_nothing_without_a_gpu():
    line = [sys.executable, "-m", "benchmarks.gpu_check"]
    done = subprocess.run(line, cwd=ROOT, env=environment(), capture_output=True, text=True, check=True)
    assert done.stdout == "There is no CUDA GPU here, so nothing was checked.\n"

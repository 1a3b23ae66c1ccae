"""What keeps a GPU busy, as far as a CPU can show it."""

import dataclasses
import functools
import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mdlm.errors import UserError
from mdlm.parallel import kernels, simulation
from mdlm.parallel.devices import GIB
from mdlm.parallel.hardware import Hardware, PlannedDevice
from mdlm.parallel.mesh import ParallelDims
from mdlm.parallel.plan import make_plan
from mdlm.training.build import build_trainer
from mdlm.training.loader import BatchLoader
from mdlm.training.spec import workload
from mdlm.training.trainer import Trainer
from tests.toys import CPU, spec_of, train, trainer_of

pytestmark = pytest.mark.slow


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))

    def count(self, part):
        return sum(part in name for name in self.names)


@pytest.mark.parametrize(
    "keys", ["objective=mdlm", "objective=block objective.block_size=4 hardware.sdpa=math"]
)
def test_a_whole_curriculum_compiles_one_unbroken_graph_for_each_shape(monkeypatch, keys):
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def strict(function, options=None, **settings):  # with fullgraph, a break is an error
        return real_compile(function, backend=backend, fullgraph=True, **settings)

    monkeypatch.setattr(torch, "compile", strict)
    monkeypatch.setattr(kernels, "compile_error", lambda device: 0.0)
    torch.compiler.reset()
    trainer = trainer_of(
        *keys.split(), "curriculum=slm388", "trainer.steps=17", "hardware.compile=true", "model.layers=3"
    )
    for step in range(1, 18):
        trainer.update(step, trainer.loader.batches(step))
    torch.compiler.reset()
    # On a CPU the last layer has a graph of its own, which serves every number of scored positions.
    assert len(graphs) == 2 * len(trainer.loader.stream.shapes()) == 4


def test_no_tensor_is_read_between_logged_steps(tmp_path, monkeypatch):
    reads, now, update = set(), [0], Trainer.update
    readers = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if (
                getattr(function, "__name__", "") in readers
                and threading.current_thread() is threading.main_thread()
            ):
                reads.add(now[0])
            return function(*args, **(kwargs or {}))

    def noting(self, step, batches):
        now[0] = step
        update(self, step, batches)

    monkeypatch.setattr(Trainer, "update", noting)
    with Reads():
        train(
            tmp_path,
            "trainer.steps=8",
            "trainer.log_every=4",
            "trainer.ema_decay=0.9",
            "hardware.micro_batch_size=2",
        )
    assert reads - {0} == {4, 8}


@functools.cache
def collectives(*keys):
    """Count a step's gathers and reductions on rank 0 of 4, and all collectives of the optimiser."""
    spec = spec_of("hardware.processes=4", "trainer.batch_size=12", "hardware.micro_batch_size=1", *keys)
    device = PlannedDevice(CPU.device, torch.float32, 8 * GIB)
    plan = make_plan(spec.hardware, spec.meta_model, workload(spec), device)
    world = dataclasses.replace(CPU, dims=spec.dims)
    batches = BatchLoader(spec.stream, spec.objective, 0, world, plan).batches(1)
    with simulation.simulated(spec.dims) as run:
        trainer = build_trainer(spec, run.world, plan, initialise=())
        with Operations() as passes:
            trainer.compute_gradients(batches)
        with Operations() as update:
            trainer.state.optimizer.step()
    return passes.count("allgather"), passes.count("reduce_scatter"), update.count("c10d")


def test_the_optimiser_talks_twice_at_any_depth():
    assert collectives("model.layers=2")[2] == collectives("model.layers=5")[2] == 2


def test_three_micro_batches_gather_and_reduce_once_where_memory_allows():
    assert collectives("model.layers=2")[:2] == (3, 3)  # two layers, and the rest
    assert collectives("hardware.defer_reduction=false")[:2] == (3 * 5, 3 * 3)


def test_auto_defers_and_graphs_only_where_it_pays():
    def chosen(spec, ranks, gib):
        work = workload(dataclasses.replace(spec, dims=ParallelDims(shard=ranks)))
        device = PlannedDevice(torch.device("cuda"), torch.bfloat16, gib * GIB)
        plan = make_plan(
            Hardware(device="cuda", processes=ranks, compile=True), spec.meta_model, work, device
        )
        return plan.defer_reduction, plan.graphed

    batch = ["trainer.batch_size=8", "trainer.seq_len=512"]
    wide = spec_of(*batch, "model.dim=4096", "model.ff_dim=11008", "model.layers=16")
    assert chosen(spec_of(*batch), 1, 80) == (False, True)
    assert chosen(wide, 1, 80) == (False, False)
    assert chosen(wide, 8, 140) == (True, False)
    assert chosen(wide, 8, 40) == (False, False)


def test_the_attention_kernel_is_the_one_asked_for():
    gradients = {}
    for name, fused in (("flash", 2), ("math", 0)):
        trainer = trainer_of(f"hardware.sdpa={name}")
        with Operations() as seen:
            trainer.compute_gradients(trainer.loader.batches(1))
        assert seen.count("flash_attention_for_cpu.") == fused
        gradients[name] = [weight.grad for weight in trainer.state.model.weights.values()]
    torch.testing.assert_close(gradients["flash"], gradients["math"])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("sdpa=cudnn", "hardware.sdpa=cudnn does not work here.*hardware.sdpa=auto"),
        ("sdpa=flash4", "hardware.sdpa=flash4 does not work here.*flash_attn"),
        ("precision=tf32", "needs a CUDA GPU"),
        ("cuda_graphs=true", "needs one CUDA GPU"),
    ],
)
def test_what_only_a_gpu_has_is_refused(key, message):
    with pytest.raises(UserError, match=message):
        trainer_of(f"hardware.{key}")

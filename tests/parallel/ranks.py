"""What the ranks of the multi-process tests run. One launch serves many checks."""

import gc
import itertools
import math
import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from mdlm import diffusion
from mdlm.checkpoint import state
from mdlm.models import Transformer
from mdlm.optim import muon
from mdlm.parallel.shards import index, local
from mdlm.parallel.world import joined
from mdlm.training import fit
from mdlm.training.build import build_trainer, build_validation, choose_plan
from tests.toys import spec_from


def wholes(trainer, tensors, prefix):
    """Of the tensors that any rank has, in one exchange. An entry that no rank holds stays NaN."""
    replica, found = trainer.state.model, {}
    held = ((name, replica.local_shard(name, tensors[name])) for name in replica.counted & tensors.keys())
    mine = [(name, box, values.numpy()) for name, each in held for box, values in each.blocks()]
    for name, box, values in itertools.chain(*trainer.world.gather(mine)):
        whole = found.setdefault(f"{prefix}/{name}", torch.full(replica.shard_specs[name].shape, math.nan))
        whole[index(box)] = torch.from_numpy(values)
    return found


def trace(config, file):
    """Writes each step's loss, gradient norm and whole gradients, then the weights and the validation bound."""
    spec, found, counts = spec_from(config), {}, {}
    with joined(spec.hardware, spec.dims) as world:
        trainer = build_trainer(spec, world, choose_plan(spec, world))
        stream = spec.stream

        def keep_gradients(*_):
            gradients = {
                name: w.grad for name, w in trainer.state.model.weights.items() if w.grad is not None
            }
            found.update(wholes(trainer, gradients, f"{step}/grad"))

        trainer.state.optimizer.register_step_pre_hook(keep_gradients)
        for step in range(1, stream.steps + 1):
            with (
                mock.patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as orthogonalise,
                mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
            ):
                trainer.update(step, trainer.loader.batches(step))
            found |= {f"{step}/{name}": torch.tensor(value) for name, value in trainer.metrics().items()}
        with trainer.inference():
            found["val/nelbo"] = torch.tensor(build_validation(spec, trainer)()["val/nelbo"])
        found |= wholes(trainer, trainer.state.final_weights, "weight")
        counts["matrices"] = sum(len(call.args[0]) for call in orthogonalise.call_args_list)
        counts["exchanges"] = exchange.call_count
        counts["held"] = sum(local(weight).numel() for weight in trainer.state.model.weights.values())
        found |= {f"count/{name}": torch.tensor(world.gather(count)) for name, count in counts.items()}
        if world.is_main:
            save_file(found, file)


def restore(config, checkpoints, file):
    """Writes all the state that it finds in each checkpoint, and the loss and gradient norm of a step from there."""
    spec, found = spec_from(config), {}
    with joined(spec.hardware, spec.dims) as world:
        plan = choose_plan(spec, world)
        trainer = build_trainer(spec, world, plan, initialise=())
        for name, folder in checkpoints.items():
            state.restore(trainer.state, Path(folder))
            found |= wholes(trainer, trainer.state.model.weights, f"{name}/weights")
            found |= wholes(trainer, trainer.state.final_weights, f"{name}/average")
            for slot in ("momentum", "exp_avg_sq"):
                slots = {
                    key: trainer.state.optimizer.state[w].get(slot)
                    for key, w in trainer.state.model.weights.items()
                }
                found |= wholes(trainer, {k: v for k, v in slots.items() if v is not None}, f"{name}/{slot}")
            trainer.update(3, trainer.loader.batches(3))
            found |= wholes(trainer, trainer.state.model.weights, f"{name}/next")
        if world.is_main:
            save_file(found, file)


def work(tasks):
    gc.set_threshold(50_000)
    for task in tasks:
        with ExitStack() as patches:
            patches.enter_context(mock.patch("mdlm.tracking.curves.draw_curves"))
            if task.get("traced"):
                patches.enter_context(mock.patch.object(torch, "compile", _traced))
            if task.get("layer by layer"):
                patches.enter_context(mock.patch("mdlm.parallel.model._GATHERED_AT_ONCE", 0))
            if "trace" in task:
                trace(task["config"], task["trace"])
            elif "restore" in task:
                restore(task["config"], task["checkpoints"], task["restore"])
            else:
                fit.train(task["config"], ["recipe=shakespeare"])


def _traced(function, dynamic=None, compile=torch.compile, **_):
    """It is split into a forward and a backward graph, but no C++ is made of them."""
    return compile(function, dynamic=dynamic, backend="aot_eager")


class OwnHead(Transformer):
    """With a head of its own, a frozen norm, and initial values that its constructor sets."""

    def __init__(self, vocabulary, **keys):
        super().__init__(vocabulary, **keys)
        self.scores = torch.nn.Linear(keys["dim"], vocabulary.size, bias=False)
        self.layers[0].mlp_norm.requires_grad_(False)
        torch.nn.init.orthogonal_(self.layers[0].attention.qkv.weight)
        self.layers[1].mlp.down.weight.data[::2] *= 0.1

    def head(self):
        return self.scores.weight


class ExtraNorm(Transformer):
    def __init__(self, vocabulary, **keys):
        super().__init__(vocabulary, **keys)
        self.layers[1].mlp_norm = torch.nn.Sequential(self.layers[1].mlp_norm, torch.nn.RMSNorm(keys["dim"]))


class PlainState(torch.optim.Optimizer):
    """Keeps its momentum as this rank's plain part, and a tensor of the whole shape on every rank."""

    def __init__(self, params, lr, **_):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                gradient, slots = local(weight.grad), self.state[weight]
                slots.setdefault("steps", torch.zeros(weight.shape)).add_(1)
                slots.setdefault("momentum", torch.zeros_like(gradient)).lerp_(gradient, 0.5)
                local(weight).sub_(slots["momentum"] * slots["steps"].mean() * group["lr"])


class Hazard(diffusion.Stratified):
    """Stands in for the time sampler, and misbehaves at one step as $HAZARD says: `what rank step`."""

    def times(self, draw, blocks):
        what, who, step = os.environ.get("HAZARD", "none 0 0").split()
        me = os.environ.get("RANK", "0")
        if "PIDS" in os.environ:
            Path(os.environ["PIDS"], str(os.getpid())).touch()
        if draw.step == int(step) and me == who and draw.batch_size > 1:
            if what == "raise":
                raise ArithmeticError("the planted bug")
            if what == "hang":
                time.sleep(600)
            os.kill(os.getpid(), getattr(signal, what))
        return super().times(draw, blocks)

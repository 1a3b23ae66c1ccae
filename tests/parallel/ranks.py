"""What the ranks of the multi-process tests run. One launch serves many checks."""

import copy
import itertools
import json
import math
import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import yaml
from safetensors.torch import save_file

from mdlm import diffusion
from mdlm.checkpoint import state
from mdlm.models import Transformer
from mdlm.optim import muon
from mdlm.parallel.shards import index, local
from mdlm.parallel.world import joined
from mdlm.training import fit
from mdlm.training.build import build_validation
from mdlm.training.spec import make_spec
from tests.toys import trainer_from


def with_hardware(config, keys):
    """Return a resolved config with other keys of `hardware`, which is much quicker than resolving it again."""
    config = copy.deepcopy(config)
    for word in keys.split():
        key, value = word.split("=")
        group, _, name = key.rpartition(".")
        node = config["hardware"][group] if group else config["hardware"]
        assert name in node, key
        node[name] = yaml.safe_load(value)
    return config


def work(tasks):
    """Do the whole runs in their order. Then do each `trace` and `restore`, joining once for each layout."""
    by_layout = {}
    for task in tasks:
        if "trace" in task or "restore" in task:
            by_layout.setdefault(json.dumps(task["config"]["hardware"]["mesh"]), []).append(task)
        else:
            with _patches_for(task):
                fit.train(task["config"], ["recipe=shakespeare"])
    for checks in by_layout.values():
        specs = [make_spec(task["config"]) for task in checks]
        with joined(specs[0].hardware, specs[0].dims) as world:
            for task, spec in zip(checks, specs, strict=True):
                with _patches_for(task):
                    found = (
                        trace(spec, world) if "trace" in task else restore(spec, world, task["checkpoints"])
                    )
                if world.is_main:
                    save_file(found, task.get("trace") or task["restore"])


@contextmanager
def _patches_for(task):
    with ExitStack() as patches:
        if task.get("traced"):
            patches.enter_context(mock.patch.object(torch, "compile", compile_without_codegen))
        if task.get("layer by layer"):
            patches.enter_context(mock.patch("mdlm.parallel.model._GATHERED_AT_ONCE", 0))
        yield


def compile_without_codegen(function, dynamic=None, compile=torch.compile, **_):
    """Split `function` into a forward and a backward graph, but make no C++ of them."""
    return compile(function, dynamic=dynamic, backend="aot_eager")


def trace(spec, world):
    """Return each step's loss, gradient norm and whole gradients, then the weights and the validation NELBO."""
    trainer = trainer_from(spec, world)
    weights = trainer.state.model.weights
    found = {}

    def keep_gradients(*_):
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        found.update(wholes(trainer, gradients, f"{step}/grad"))

    trainer.state.optimizer.register_step_pre_hook(keep_gradients)
    for step in range(1, spec.stream.steps + 1):
        with (
            mock.patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as orthogonalise,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        ):
            trainer.update(step, trainer.loader.batches(step))
        found |= {f"{step}/{name}": torch.tensor(value) for name, value in trainer.metrics().items()}
    with trainer.inference():
        found["val/nelbo"] = torch.tensor(build_validation(spec, trainer)()["val/nelbo"])
    found |= wholes(trainer, trainer.state.final_weights, "weight")
    counts = {
        "matrices": sum(len(call.args[0]) for call in orthogonalise.call_args_list),
        "exchanges": exchange.call_count,
        "held": sum(local(weight).numel() for weight in weights.values()),
    }
    by_rank = world.gather(counts)
    return found | {f"count/{name}": torch.tensor([each[name] for each in by_rank]) for name in counts}


def restore(spec, world, checkpoints):
    """Return all the state that it finds in each checkpoint, and the weights after one step from there."""
    trainer = trainer_from(spec, world, initialise=())
    weights = trainer.state.model.weights
    found = {}
    for name, folder in checkpoints.items():
        state.restore(trainer.state, Path(folder))
        found |= wholes(trainer, weights, f"{name}/weights")
        found |= wholes(trainer, trainer.state.final_weights, f"{name}/average")
        slots = {key: trainer.state.optimizer.state[weight] for key, weight in weights.items()}
        for slot in ("momentum", "exp_avg_sq"):
            values = {key: held[slot] for key, held in slots.items() if slot in held}
            found |= wholes(trainer, values, f"{name}/{slot}")
        trainer.update(3, trainer.loader.batches(3))
        found |= wholes(trainer, weights, f"{name}/next")
    return found


def wholes(trainer, tensors, prefix):
    """Gather the tensors that any rank has, in one exchange. An entry that no rank holds stays NaN."""
    model = trainer.state.model
    shards = ((name, model.local_shard(name, tensors[name])) for name in model.counted & tensors.keys())
    mine = [(name, box, values.numpy()) for name, shard in shards for box, values in shard.blocks()]
    found = {}
    for name, box, values in itertools.chain(*trainer.world.gather(mine)):
        whole = found.setdefault(f"{prefix}/{name}", torch.full(model.shard_specs[name].shape, math.nan))
        whole[index(box)] = torch.from_numpy(values)
    return found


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


class OwnBlocks(Transformer):
    def blocks(self, x, *rest):
        return super().blocks(x, *rest).cumsum(1)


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
            os.kill(os.getpid(), getattr(signal, what))
        return super().times(draw, blocks)

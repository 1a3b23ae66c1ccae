"""What the process that forks.py forks from does first, so that its children need not."""

import atexit
import gc
import importlib
import logging
import os
from contextlib import suppress
from unittest import mock

import torch
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from tests import quick_hydra
from tests.parallel import forks, ranks
from tests.toys import trainer_of

gc.set_threshold(50_000)
quick_hydra.install()
logging.disable(logging.WARNING)
for name in ("mdlm.train", "torch.distributed.run", "torch._inductor.compile_fx", "torchao.float8"):
    with suppress(ImportError):
        importlib.import_module(name)
# No backward pass: it may start autograd's threads, after which a forked process cannot use autograd.
trainer = trainer_of("model.layers=1")
with torch.no_grad():
    ranks.compile_without_codegen(trainer.state.model.scorer.model)(trainer.loader.batches(1)[0].tokens)
torch.compiler.reset()
logging.disable(logging.NOTSET)

mock.patch("mdlm.tracking.curves.draw_curves").start()
SubprocessHandler._popen = forks.fork_instead_of_exec
gc.freeze()
atexit.register(os._exit, 0)  # or Triton would report the frozen objects as leaks

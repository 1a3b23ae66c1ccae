"""A time sampler that misbehaves at step 4, once for each `what` in the current folder."""

import os
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

from mdlm import diffusion
from mdlm.parallel import signals

# As tests/conftest.py does, for the processes that a launcher starts.
mock.patch("mdlm.tracking.curves.draw_curves").start()


class Once(diffusion.Stratified):
    def __init__(self, what: str, api_key: str = ""):
        self.what = what

    def times(self, draw, blocks):
        if draw.step == 4 and draw.batch_size > 1 and self.what != "none" and not Path(self.what).exists():
            Path(self.what).touch()
            if self.what == "bug":
                raise ArithmeticError("the planted bug")
            if self.what == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            # Signal the process that runs the sweep's job, and wait for it to be passed on.
            first, *later = self.what.split("_")
            os.kill(os.getppid(), getattr(signal, first))
            for name in later:  # as Slurm pre-empts: the second signal comes when the arm has long been saved
                subprocess.Popen(f"sleep 2; kill -s {name.removeprefix('SIG')} {os.getppid()}", shell=True)
            while not signals.received:
                time.sleep(0.01)
        return super().times(draw, blocks)

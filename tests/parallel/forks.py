"""Starts the tests' processes as forks of one that has imported everything, which saves five seconds each.

They are real processes with their own signals, environment and exit status. So are the ranks that they start.
"""

import functools
import gc
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from mdlm.parallel import launch
from mdlm.parallel.hardware import Hardware
from tests.toys import environment

_ALWAYS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}  # threads do not survive a fork
_TIMEOUT = 240


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.parallel.warm_up"])
    with mock.patch.dict(os.environ, environment(**_ALWAYS)):
        multiprocessing.forkserver.ensure_running()
    return context


def call(function, *arguments):
    """Return what `function` returns in a new process."""
    variables = environment(**_ALWAYS)
    with ProcessPoolExecutor(1, _context(), _set_environment, (variables,)) as pool:
        return pool.submit(function, *arguments).result()


def on_ranks(function, argument, count):
    return call(launch.start, function, argument, Hardware(device="cpu", processes=count))


class Command:
    """Runs `python -m MODULE ...`, with its output and its errors in one pipe."""

    def __init__(self, line, cwd, **variables):
        self.pipe, writer = _context().Pipe(duplex=False)
        self.process = _context().Process(
            target=_run_command, args=(line, cwd, environment(**_ALWAYS, **variables), writer)
        )
        self.process.start()
        writer.close()
        self.output = b""

    def read(self, until=None):
        """Return all output once it holds `until`, or else once every process has closed the pipe."""
        while until is None or until.encode() not in self.output:
            if not multiprocessing.connection.wait([self.pipe], _TIMEOUT):
                self.process.kill()
                raise TimeoutError(self.output.decode())
            if not (more := os.read(self.pipe.fileno(), 2**16)):
                assert until is None, self.output.decode()
                break
            self.output += more
        return self.output.decode()

    def signal(self, number):
        os.kill(self.process.pid, number)


def finish(*commands, code=0):
    output = "".join(command.read() for command in commands)
    for command in commands:
        command.process.join()
        assert command.process.exitcode == code, output
    return output


def fork_instead_of_exec(handler, line, variables):
    """Stand in for the method through which torch's launcher starts a rank."""

    def become_rank():
        gc.enable()
        # Popen returns once its pipe is closed. The numbers stay taken, since inherited objects still use them.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - {0, 1, 2, null}:
            os.dup2(null, descriptor)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os._exit(_run_module(line, variables))

    return subprocess.Popen(line, start_new_session=True, restore_signals=False, preexec_fn=become_rank)


def _run_command(line, cwd, variables, writer):
    os.chdir(cwd)
    os.dup2(writer.fileno(), 1)
    os.dup2(writer.fileno(), 2)
    writer.close()
    os._exit(_run_module(line, variables))


def _run_module(line, variables):
    """Do what the interpreter would with this command line, and return its exit status."""
    _set_environment(variables)
    sys.argv = list(line[line.index("-m") + 1 :])
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="runpy")  # it has been imported already
    status = 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    sys.stdout.flush()
    return status


def _set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)

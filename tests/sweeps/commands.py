"""Runs a command in this process, which spares it the import of torch."""

import sys
from unittest import mock

from hydra._internal.hydra import Hydra
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode


def exit_status(main, words):
    """Hydra's two trial compositions, of the mode and of each job, are left out: they take a third of the time."""

    def mode(self, config_name, overrides):
        return RunMode.MULTIRUN if "hydra.mode=MULTIRUN" in overrides else None

    with (
        mock.patch.object(sys, "argv", ["mdlm", *words]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(Hydra, "get_mode", mode),
        mock.patch.object(Sweeper, "validate_batch_is_legal", lambda *_: None),
    ):
        try:
            main()
        except SystemExit as ended:
            return ended.code
    return 0

"""Where the YAML files are."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def initialised() -> AbstractContextManager[Any]:
    """Point Hydra at conf/, unless a running command has done so."""

    if GlobalHydra.instance().is_initialized():
        return nullcontext()
    return hydra.initialize_config_dir(str(CONF), version_base="1.3")


def option_of(group: str, name: str) -> dict[str, Any]:
    """Return the keys of an option that builds on no other."""
    return yaml.safe_load((CONF / group / f"{name}.yaml").read_bytes())

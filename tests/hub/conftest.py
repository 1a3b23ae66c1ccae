import logging

import pytest
from huggingface_hub import constants

from mdlm.core import console
from tests.hub import loopback


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, pointed at the loopback Hub with a made-up token. Nothing waits between tries."""
    with loopback.serving() as server:
        variables = loopback.variables(server, tmp_path / "home")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for name in (
            "HF_REPO_ID",
            "HUGGING_FACE_HUB_TOKEN",
            "HF_OIDC_RESOURCE",
            "WANDB_API_KEY",
            "WANDB_MODE",
        ):
            monkeypatch.delenv(name, raising=False)
        read_at_import = {
            "HUGGINGFACE_CO_URL_TEMPLATE": constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
                constants.ENDPOINT, server.url
            ),
            "ENDPOINT": server.url,
            "HF_HUB_CACHE": variables["HF_HUB_CACHE"],
            "HF_TOKEN_PATH": variables["HF_TOKEN_PATH"],
            "HF_STORED_TOKENS_PATH": str(tmp_path / "home" / "stored_tokens"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }
        for name, value in read_at_import.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda _: None)
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.fixture
def said(capsys, monkeypatch):
    """Gives all that this package and the client have printed or logged since it was last called."""
    ours, theirs = logging.getLogger("mdlm"), logging.getLogger("huggingface_hub")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(ours, name, getattr(ours, name))
    level = ours.level
    console.start_logging()
    monkeypatch.setattr(theirs, "handlers", ours.handlers)
    yield lambda: "".join(capsys.readouterr())
    ours.setLevel(level)

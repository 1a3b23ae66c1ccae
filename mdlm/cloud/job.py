"""A job as the service takes it, and the `hf` command that asks for the same."""

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from huggingface_hub import Volume

from mdlm.cloud.machines import Machine

if TYPE_CHECKING:
    from mdlm.cloud.bundle import Bundle

MOUNTS = "/mnt/mdlm"  # /data is the client's own
BUNDLE, BUCKET = f"{MOUNTS}/bundle", f"{MOUNTS}/bucket"


@dataclass(frozen=True)
class Job:
    name: str
    namespace: str
    machine: Machine
    seconds: int  # the timeout
    image: str
    requirements: list[str]
    program: list[str]
    bundle: "Bundle"
    bucket: str | None
    volumes: list[Volume]  # all but the bundle's
    labels: dict[str, str]
    env: dict[str, str]
    secrets: list[str]  # their names: the values are read only to submit

    @property
    def command(self) -> list[str]:
        return ["uv", "run", *_each("--with", self.requirements), *self.program]

    @property
    def places(self) -> set[tuple[str, str]]:
        """The labels that say where it writes."""
        return {(key, value) for key, value in self.labels.items() if key in ("mdlm-folder", "mdlm-repo")}

    def shell(self) -> str:
        """The client uploads the bundle's folder itself."""
        volumes = [f"{self.bundle.as_folder()}:{BUNDLE}", *(volume.to_uri() for volume in self.volumes)]
        words = [
            *("hf", "jobs", "uv", "run", "--namespace", self.namespace, "--flavor", self.machine.flavor),
            *("--timeout", f"{self.seconds}s", "--image", self.image),
            *_each("--label", [f"{key}={value}" for key, value in self.labels.items()]),
            *_each("--env", [f"{key}={value}" for key, value in self.env.items()]),
            *_each("--secrets", self.secrets),
            *_each("--volume", volumes),
            *_each("--with", self.requirements),
            *("--", *self.program),
        ]
        create = f"hf buckets create {self.bucket} --private --exist-ok\n" if self.bucket else ""
        return create + shlex.join(words)


def _each(flag: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]

"""A job as the service takes it: the machine to rent, and what to run there."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from huggingface_hub import Volume

from mdlm.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from mdlm.cloud.bundle import Bundle

MOUNTS = "/mnt/mdlm"  # the client mounts its own files at /data
BUNDLE_MOUNT = f"{MOUNTS}/bundle"


@dataclass(frozen=True)
class Machine:
    flavor: str
    price: float | None = None  # dollars an hour
    disk: float | None = None  # bytes

    @property
    def gpus(self) -> int:
        if self.flavor.startswith("cpu"):
            return 0
        count = re.search(r"x(\d+)$", self.flavor)
        return int(count[1]) if count else 1

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def has(self, accelerator: str) -> bool:
        family = re.sub(r"(-small|-medium|-large)?(x\d+)?$", "", self.flavor)
        return accelerator.lower().replace(" ", "-") == family


def choose_machine(hardware: Mapping[str, Any], flavor: str | None, offers: list[Machine]) -> Machine:
    """Return the machine that `flavor` names, or else the one that the `hardware` group describes."""
    if hardware.get("nodes", 1) != 1:
        raise UserError(f"hardware.nodes={hardware['nodes']}, and a job is one machine. Try hardware=a100x8.")
    by_flavor = {machine.flavor: machine for machine in offers}
    device = hardware.get("device")
    processes = hardware.get("processes", "auto")
    if not flavor and device != "cpu":
        accelerator = hardware.get("accelerator")
        count = 1 if processes == "auto" else processes
        if fitting := [each for each in offers if each.has(str(accelerator)) and each.gpus == count]:
            return max(fitting, key=lambda each: "large" in each.flavor)  # a small one has little host memory
        problem = f"Jobs offers no {count} × {accelerator}" if accelerator else "Say which machine to rent"
        raise UserError(
            f"{problem}. Choose a preset, such as hardware=a10g, a100, a100x4, h200 or cpu, "
            f"or set job.flavor to one of: {', '.join(by_flavor)}."
        )
    flavor = flavor or "cpu-upgrade"
    if not (machine := by_flavor.get(flavor)):
        # The nearest spelling could cost four times as much.
        alike = [name for name in by_flavor if name.startswith(flavor)]
        hint = f"Choose from: {', '.join(alike)}." if alike else did_you_mean(flavor, by_flavor)
        raise UserError(f"job.flavor={flavor} is not on offer. {hint}")
    if device not in ("auto", machine.device) or (machine.gpus and processes not in ("auto", machine.gpus)):
        raise UserError(
            f"job.flavor={flavor} has {machine.gpus} GPU(s), and hardware asks for {processes} × {device}. "
            "Make them agree, or leave one of them out."
        )
    return machine


@dataclass(frozen=True)
class JobSpec:
    name: str
    namespace: str
    machine: Machine
    timeout: int  # seconds
    image: str
    program: list[str]
    bundle: "Bundle"
    bucket: str | None
    volumes: list[Volume]  # all but the bundle's
    labels: dict[str, str]
    env: dict[str, str]
    secrets: list[str]  # names of variables, whose values are read only to submit

    @property
    def command(self) -> list[str]:
        return ["uv", "run", *_repeated("--with", self.bundle.requirements), *self.program]

    @property
    def destinations(self) -> set[tuple[str, str]]:
        """Return the labels that say where the job writes."""
        return {(key, value) for key, value in self.labels.items() if key in ("mdlm-folder", "mdlm-repo")}

    def as_shell(self) -> str:
        """Return `hf` commands that submit the same job. That client uploads a local folder itself."""
        volumes = [f"{self.bundle.as_folder()}:{BUNDLE_MOUNT}", *(volume.to_uri() for volume in self.volumes)]
        words = [
            *("hf", "jobs", "uv", "run", "--namespace", self.namespace, "--flavor", self.machine.flavor),
            *("--timeout", f"{self.timeout}s", "--image", self.image),
            *_repeated("--label", map("=".join, self.labels.items())),
            *_repeated("--env", map("=".join, self.env.items())),
            *_repeated("--secrets", self.secrets),
            *_repeated("--volume", volumes),
            *_repeated("--with", self.bundle.requirements),
            *("--", *self.program),
        ]
        create = f"hf buckets create {self.bucket} --private --exist-ok\n" if self.bucket else ""
        return create + shlex.join(words)


def _repeated(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]

"""Which machine to rent, and for how long."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mdlm.errors import UserError, did_you_mean

_CPU = "cpu-upgrade"
_UNITS_AN_HOUR = {"second": 3600, "minute": 60, "hour": 1}
# Generous guesses: only the time that is used is paid for.
_SLACK, _STEP_SECONDS, _STAGING_RATE, _SET_UP_SECONDS = 3, 0.1, 50e6, 1800


@dataclass(frozen=True)
class Machine:
    flavor: str
    price: float | None = None  # dollars an hour
    disk: float | None = None  # bytes

    @staticmethod
    def of(offer: Any) -> "Machine":
        units = _UNITS_AN_HOUR.get(offer.unit_label)
        disk = re.fullmatch(r"([\d.]+) ?([GT])i?B", offer.ephemeral_storage)
        size = float(disk[1]) * {"G": 1e9, "T": 1e12}[disk[2]] if disk else None
        return Machine(offer.name, offer.unit_cost_usd * units if units else None, size)

    @property
    def gpus(self) -> int:
        count = re.search(r"x(\d+)$", self.flavor)
        return 0 if self.flavor.startswith("cpu") else int(count[1]) if count else 1

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def accelerator(self) -> str | None:
        """As `hardware.accelerator` names it, if plans can be made for it."""
        from mdlm.parallel.devices import ACCELERATORS

        return next(filter(self.has, ACCELERATORS), None)

    def has(self, accelerator: str) -> bool:
        family = re.sub(r"(-small|-medium|-large)?(x\d+)?$", "", self.flavor)
        return accelerator.lower().replace(" ", "-") == family

    def planned(self, hardware: Mapping[str, Any]) -> dict[str, Any]:
        """`hardware` as it will turn out on this machine."""
        processes = self.gpus or hardware.get("processes", "auto")
        return {**hardware, "device": self.device, "processes": processes, "accelerator": self.accelerator}


def choose(hardware: Any, flavor: str | None, offers: list[Machine]) -> Machine:
    """The one that `flavor` names, or else the one that the `hardware` group describes."""
    if not isinstance(hardware, Mapping):
        raise UserError("Say which machine to rent, as in hardware=a100.")
    if hardware.get("nodes", 1) != 1:
        raise UserError(f"hardware.nodes={hardware['nodes']}, and a job is one machine. Try hardware=a100x8.")
    names = {machine.flavor: machine for machine in offers}
    device, processes = hardware.get("device"), hardware.get("processes", "auto")
    if flavor := flavor or (_CPU if device == "cpu" else None):
        if not (machine := names.get(flavor)):
            alike = [
                name for name in names if name.startswith(flavor)
            ]  # the nearest could cost four times as much
            hint = f"Choose from: {', '.join(alike)}." if alike else did_you_mean(flavor, names)
            raise UserError(f"job.flavor={flavor} is not on offer. {hint}")
        if device not in ("auto", machine.device) or (
            machine.gpus and processes not in ("auto", machine.gpus)
        ):
            raise UserError(
                f"job.flavor={flavor} has {machine.gpus} GPU(s), and hardware asks for {processes} × {device}. "
                "Make them agree, or leave one of them out."
            )
        return machine
    accelerator, count = hardware.get("accelerator"), 1 if processes == "auto" else processes
    if fitting := [each for each in offers if each.has(str(accelerator)) and each.gpus == count]:
        return max(fitting, key=lambda each: "large" in each.flavor)  # a small one has little host memory
    trouble = f"Jobs offers no {count} × {accelerator}" if accelerator else "Say which machine to rent"
    raise UserError(
        f"{trouble}. Choose a preset, such as hardware=a10g, a100, a100x4, h200 or cpu, "
        f"or set job.flavor to one of: {', '.join(names)}."
    )


def timeout(hours: float, steps: int, data_bytes: float) -> int:
    """In seconds: whole quarters of an hour."""
    seconds = _SLACK * 3600 * hours + _STEP_SECONDS * steps + data_bytes / _STAGING_RATE + _SET_UP_SECONDS
    return 900 * math.ceil(seconds / 900)

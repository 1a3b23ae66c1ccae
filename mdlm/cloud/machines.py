"""Which machine to rent, and for how long."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mdlm.errors import UserError, did_you_mean
from mdlm.parallel.devices import ACCELERATORS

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
    def accelerator(self) -> str | None:
        """As `hardware.accelerator` names it, if plans can be made for it."""
        family = re.sub(r"(-small|-medium|-large)?(x\d+)?$", "", self.flavor)
        return next((name for name in ACCELERATORS if name.lower().replace(" ", "-") == family), None)

    def planned(self, hardware: Mapping[str, Any]) -> dict[str, Any]:
        """`hardware` as it will turn out on this machine."""
        device, processes = "cuda" if self.gpus else "cpu", hardware.get("processes", "auto")
        if hardware.get("device") not in ("auto", device) or (
            self.gpus and processes not in ("auto", self.gpus)
        ):
            raise UserError(
                f"job.flavor={self.flavor} has {self.gpus} GPU(s), and hardware asks for {processes} × "
                f"{hardware.get('device')}. Make them agree, or leave one of them out."
            )
        return {
            **hardware,
            "device": device,
            "processes": self.gpus or processes,
            "accelerator": self.accelerator,
        }


def choose(hardware: Mapping[str, Any], flavor: str | None, offers: list[Machine]) -> Machine:
    names = {machine.flavor: machine for machine in offers}
    if hardware.get("nodes", 1) != 1:
        raise UserError(f"hardware.nodes={hardware['nodes']}, and a job is one machine. Try hardware=a100x8.")
    if flavor := flavor or (_CPU if hardware.get("device") == "cpu" else None):
        if flavor not in names:
            raise UserError(f"job.flavor={flavor} is not on offer. {did_you_mean(flavor, names)}")
        return names[flavor]
    accelerator, processes = hardware.get("accelerator"), hardware.get("processes")
    count = 1 if processes == "auto" else processes
    if fitting := [
        each for each in offers if accelerator and (each.accelerator, each.gpus) == (accelerator, count)
    ]:
        return max(
            fitting, key=lambda each: "large" in each.flavor
        )  # a small one has little memory on the host
    trouble = f"Jobs offers no {count} × {accelerator}" if accelerator else "Say which machine to rent"
    raise UserError(
        f"{trouble}. Choose a preset, such as hardware=a10g, a100, a100x4, h200 or cpu, "
        f"or set job.flavor to one of: {', '.join(names)}."
    )


def timeout(hours: float, steps: int, data_bytes: float) -> int:
    """In seconds: whole quarters of an hour."""
    seconds = _SLACK * 3600 * hours + _STEP_SECONDS * steps + data_bytes / _STAGING_RATE + _SET_UP_SECONDS
    return 900 * math.ceil(seconds / 900)

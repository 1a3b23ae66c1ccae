"""The errors that commands print as they are, and the value ranges that config keys are checked against."""

import difflib
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

UNFINISHED = 75  # the exit status of a run that stopped before its last step; by convention, "try again"


class UserError(ValueError):
    """A mistake that the user can mend. Commands print it without a traceback.

    The message names the key or file, the cause and the fix.
    """


class Diverged(UserError):
    """The loss or its gradient stopped being finite. Training again would end the same way."""


class RewardFailed(UserError):
    """A reward function raised, or gave no finite number. The weights are intact, so the run saves them."""


class RankFailed(RuntimeError):
    """A bug in another process. The message holds that process's traceback, so commands print no second one."""


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest of `known`, or else lists them."""
    choices = sorted(known)
    if close := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {prefix}{close[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "It takes no keys."


# Annotate a constructor's arguments with these: `instantiate` enforces them and names the key.
Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]

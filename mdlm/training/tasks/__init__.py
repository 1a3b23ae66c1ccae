"""What a run optimises. The `task` group chooses one."""

from mdlm.training.tasks.denoise import Denoise
from mdlm.training.tasks.task import StepOutput, Task

__all__ = ["Denoise", "StepOutput", "Task"]

"""What a run optimises. The `task` group chooses one."""

from mdlm.training.tasks.denoise import Denoise
from mdlm.training.tasks.distill import Distill
from mdlm.training.tasks.dpo import DPO
from mdlm.training.tasks.grpo import GRPO
from mdlm.training.tasks.post_training import PostTraining
from mdlm.training.tasks.task import StepOutput, Task, TaskContext

__all__ = ["DPO", "GRPO", "Denoise", "Distill", "PostTraining", "StepOutput", "Task", "TaskContext"]

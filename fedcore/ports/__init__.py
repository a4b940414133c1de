"""The interfaces between the engine and its parts. Implement one to extend fedcore."""

from fedcore.ports import executor, jobs, plan, platform, policy, stage, store, task
from fedcore.ports import renamed as renamed

__all__ = ["executor", "jobs", "plan", "platform", "policy", "stage", "store", "task"]

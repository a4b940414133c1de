"""The interfaces between the engine and its parts. Implement one to extend fedcore.

A part holds settings and never state. After a crash it is built anew and asked again, so whatever
changes must be in the log, or in the `state` of a stage's context.
[`fedcore.testing`][fedcore.testing] has suites that check your part.
"""

from fedcore.ports import executor, jobs, plan, platform, policy, stage, store, task
from fedcore.ports import renamed as renamed

__all__ = ["executor", "jobs", "plan", "platform", "policy", "stage", "store", "task"]

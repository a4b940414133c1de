"""The errors that fedcore raises. Each message names the cause and the fix.

Catch `InvalidInput` for a mistake in the caller's settings, code or files, and `RunFailed` for a
run that broke off.
"""


class FedcoreError(Exception):
    """The root of every error that fedcore raises."""


class FedcoreWarning(UserWarning):
    """A run dropped, ignored or could not honour something, and goes on.

    Python shows it at the line that built the federation.
    """

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code
        """A stable word for the cause, such as "zero-update"."""


class InvalidInput(FedcoreError, ValueError):
    """The caller gave a setting, a file or a value that cannot be used."""


class MissingExtra(InvalidInput, ImportError):
    """A feature needs an optional package that is not installed."""

    @classmethod
    def of(cls, feature: str, extra: str) -> "MissingExtra":
        """The error for a `feature` that needs the packages of this `extra`."""
        return cls(
            f"{feature} needs fedcore's '{extra}' extra. "
            f'In a clone of fedcore, run: pip install ".[{extra}]"'
        )


class InvalidTask(InvalidInput):
    """A trainer or a tester cannot be federated as it is written."""


class InvalidReturnType(InvalidTask):
    """A trainer does not return a `TrainResult`, or a tester a `TestResult`."""


class MissingNetParam(InvalidTask):
    """No parameter of the function takes the model."""


class MissingDataParam(InvalidTask):
    """No parameter of the function takes the data."""


class MissingTrainerSpec(InvalidTask):
    """The function given as a trainer is marked as a tester."""


class MissingTesterSpec(InvalidTask):
    """The function given as a tester is marked as a trainer."""


class NetTypeMismatch(InvalidTask):
    """The trainer, the tester and the model disagree on the model's class."""


class UnsoundMix(InvalidInput):
    """Settings that each work alone would break a guarantee together, so they are refused."""


class PolicyRefused(InvalidInput):
    """A run asks for what a site's policy forbids. The text goes to the coordinator too."""

    def __init__(self, rule: str, message: str = "") -> None:
        super().__init__(rule, message)
        self.rule = rule
        """The policy's key, such as "min_rows"."""
        self.message = message

    def __str__(self) -> str:
        return f"The site's policy refuses this, by its rule {self.rule}: {self.message}"


class RunMismatch(InvalidInput):
    """A run folder was made by another federation than the one that would continue it."""


class RunLocked(InvalidInput):
    """Another run is writing to the run folder, or has taken it over."""


class NewerFormat(InvalidInput):
    """Stored data has a format version that this release does not know."""


class CodecError(InvalidInput):
    """Encoded tensors are damaged, too large, or meant for another base."""


class RunFailed(FedcoreError, RuntimeError):
    """A run cannot go on. Its completed rounds are kept."""


class AllClientsFailed(RunFailed):
    """Whole cohorts failed, so the fault is likely in the trainer. It has the first traceback.

    A small cohort may hold only bad clients by chance. So before any client has succeeded, the run
    ends once two different clients have failed, or one in the last round. Afterwards it takes five
    in a row, or all of them if there are fewer.
    """


class WarningAsError(RunFailed, FedcoreWarning):
    """A warning ended the run, since it has `strict=True` or a filter makes warnings errors."""

    __init__ = FedcoreWarning.__init__


class RunDamaged(RunFailed):
    """Part of a run folder, or of its remote copy, is missing or does not match its digest."""


class InvalidUpdate(FedcoreError):
    """One client's update cannot be used. The engine turns this into `UpdateRejected`."""


class RoundAborted(FedcoreError):
    """A stage gives up on the round. The engine completes it with the old model."""

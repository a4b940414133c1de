"""From the flags of `fedcore join` to what the site brings to each run."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from fedcore import executors
from fedcore.cli.plugins import is_reference, parts_of, resolve, with_flags
from fedcore.data import Preprocessing
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.harness import Experiment, Predictor
from fedcore.harness.sites import (
    ExperimentOffer,
    Site,
    SiteRun,
    site_rules,
    study_rules,
    without_effect,
)
from fedcore.privacy import CentralDP, ExampleDP, LocalDP, SecureAggregation
from fedcore_adapters.http.commands.console import Notes, say
from fedcore_adapters.http.site.offer import RunOffer
from fedcore_adapters.http.site.policy import Requirement, SitePolicy
from fedcore_adapters.http.tls import Bundle, read_text

_BUILT_IN = (CentralDP, ExampleDP, LocalDP, SecureAggregation)
_BY_FUNCTION = "No effect, since the function says what the site brings"


class ExperimentSetup:
    """The `setup` of a site that an experiment file and flags describe.

    All that can be checked before a run is offered is checked here, so a mistake shows at once.
    """

    def __init__(
        self,
        experiment: Experiment,
        arguments: argparse.Namespace,
        given: Mapping[str, str],
        policy: SitePolicy,
        notes: Notes,
    ) -> None:
        self._experiment, self._given, self._arguments = experiment, given, arguments
        self._mechanisms = parts_of(experiment, "privacy")
        self._notes = notes
        self.offered = False
        self.run: SiteRun | None = None
        """The newest that was built."""
        self.privacy = policy.privacy
        """The site's own mechanism in that run, or in the training that follows it."""
        self.own_error: InvalidInput | None = None
        """What is wrong by the site's own files. It is raised only if no run is offered, because a
        run's schema may put it right, and a refusal should reach the coordinator."""
        file = arguments.preprocessing
        self._evaluated = arguments.evaluate and Predictor(
            arguments.evaluate, experiment.model if is_reference(experiment.model) else None
        )
        self._site = Site(
            experiment,
            preprocessing=file and Preprocessing.from_json(read_text(file)),
            client=arguments.client or (arguments.bundle and Bundle.read(arguments.bundle).site),
            own_model=any(key.partition(".")[0] == "model" for key in given),
            withheld=tuple(policy.withhold),
        )
        try:
            self._check_own_files(policy)
        except PolicyRefused as refusal:
            self.own_error = refusal
        except InvalidInput as error:
            if not self._site.may_need_schema():
                raise
            if "label" in experiment.data and "columns" not in experiment.data:
                self.own_error = error

    @property
    def join_arguments(self) -> dict[str, Any]:
        experiment = self._experiment
        return {
            "setup": self,
            "device": experiment.device,
            "threads": experiment.threads if "threads" in self._given else None,
            "executor": executors.InProcess() if experiment.workers == 0 else None,
        }

    def __call__(self, offer: RunOffer) -> dict[str, Any]:
        self.offered, self.run = True, None
        announced = ExperimentOffer.within(offer.description)
        policy = _with_privacy(
            offer.policy, self._mechanisms, announced.privacy if announced else ()
        )
        check_ledger(policy, self._arguments.state_dir, dry_run=self._arguments.dry_run)
        self.privacy = policy.privacy
        if "study" in offer.description:
            return {**self._study(structs.replace(offer, policy=policy)), "policy": policy}
        if announced is None or not announced.asks_for_scales:
            run = self._site.training(announced)
        else:
            private = policy.privacy is not None
            run = self._site.scales(announced, min_cell=policy.min_cell, private=private)
            if private:  # Its answer is a constant, which needs no noise and shows no count.
                policy.check_rows(len(run.rows.rows.train))
                policy = structs.replace(policy, privacy=None, min_rows=0, min_cell=0)
        self._report(run)
        self.run = run
        return {
            "task": run.task,
            "model": run.model,
            "data": run.data,
            "columns": run.rows.columns,
            "own_config": run.own_config,
            "policy": policy,
        }

    def _study(self, offer: RunOffer) -> dict[str, Any]:
        from fedcore.analytics import StudySite  # It needs an extra, which training does not.

        own = self._site.study()
        self._notes.say(*without_effect(self._given, study_rules(pinned=self._site.pinned)))
        self._check_fit(own.misfits)
        # A column that is withheld by its number is gone, and the others have moved up.
        names = [name for name in offer.policy.withhold if not name.isdecimal()]
        policy = structs.replace(offer.policy, withhold=names)
        answer = StudySite(own.table, model=self._evaluated, threads=self.join_arguments["threads"])
        return answer(structs.replace(offer, policy=policy))

    def _check_own_files(self, policy: SitePolicy) -> None:
        if self._site.pinned:
            self.run = run = self._site.training(None)
            self._report(run)
            policy.check_rows(len(run.rows.rows.train))
            return
        # This loads the data as a rehearsal would. If the run has a schema it is none, and warnings
        # about columns that the run does not use would mislead.
        with self._notes.muted():
            self.run = self._site.training(None)

    def _report(self, run: SiteRun) -> None:
        rules = site_rules(self._experiment, rehearsal=run.rows.rehearsal)
        self._notes.say(*without_effect(self._given, rules), *run.rows.notes)
        self._check_fit(run.rows.misfits)

    def _check_fit(self, misfits: Sequence[str]) -> None:
        self._notes.warn(*misfits)
        if self._experiment.strict and misfits:
            raise PolicyRefused("strict", "some of the site's values do not fit the run's columns.")


def from_function(
    reference: str, arguments: argparse.Namespace, given: Mapping[str, str], policy: SitePolicy
) -> dict[str, Any]:
    """The arguments of `join` that a `module:function` returns, under the flags' policy."""
    own = resolve(reference, Path.cwd())()
    if not isinstance(own, Mapping) or not (
        "setup" in own or own.keys() >= {"task", "model", "data"}
    ):
        raise InvalidInput(f"{reference} must return a dict with task, model and data.")
    if "policy" in own and arguments.policy is not None:
        raise InvalidInput(f"Both {reference} and --policy give a policy. Keep one.")
    if clash := own.keys() & {"dry_run", "standing"}:
        raise InvalidInput(f"{reference} returns {min(clash)}. Use the command's flag for that.")
    # What protects the rows is never dropped: it becomes part of the policy.
    rules = {"": _BY_FUNCTION, "flag": None, "privacy": None, "data.ignore": None}
    unused = ("preprocessing", "schema", "client", "evaluate", *own)
    say(*without_effect(given, rules | {f"flag.{name}": _BY_FUNCTION for name in unused}))
    flags = with_flags(Experiment(), arguments)
    policy = _with_privacy(own.get("policy") or policy, parts_of(flags, "privacy"), ())
    if ignored := flags.data.get("ignore"):
        names = ignored if isinstance(ignored, list) else [ignored]
        policy = structs.replace(policy, withhold=(*policy.withhold, *map(str, names)))
    check_ledger(policy, own.get("state_dir", arguments.state_dir), dry_run=arguments.dry_run)
    return {**own, "policy": policy}


def _with_privacy(
    policy: SitePolicy, mechanisms: Sequence[Any], of_run: Collection[str]
) -> SitePolicy:
    """The site applies a local mechanism itself, and requires any other of the run.

    A `LocalDP` that the run has too is only required, or its noise would be added twice.
    """
    settings = structs.asdict(policy)
    applied = (ExampleDP,) if "LocalDP" in of_run else (ExampleDP, LocalDP)
    for each in mechanisms:
        if not isinstance(each, _BUILT_IN):
            if type(each).__name__ not in of_run:  # The coordinator's word is all that there is.
                raise PolicyRefused("privacy", f"the run has no {type(each).__name__}.")
        elif not isinstance(each, applied):
            if (required := _requirement(each)) not in settings["require"]:
                settings["require"] = (*settings["require"], required)
        elif settings["privacy"] in (None, each):
            settings |= {"privacy": each, "share_errors": False}
        else:
            raise InvalidInput("The site's privacy is set twice, with other settings. Keep one.")
    return SitePolicy(**settings)


def _requirement(mechanism: Any) -> Requirement:
    """With those of its settings that a site can hold a coordinator to."""
    match mechanism:
        case LocalDP(epsilon=None):
            say("Warning: without an epsilon, the site checks only that the run has LocalDP.")
            return Requirement(name="LocalDP")
        case LocalDP():
            return Requirement(name="LocalDP", epsilon=mechanism.epsilon, delta=mechanism.delta)
        case SecureAggregation(threshold=int(count)):
            return Requirement(name="SecureAggregation", threshold=count)
    return Requirement(name=type(mechanism).__name__)


def check_ledger(policy: SitePolicy, state_dir: object, *, dry_run: bool) -> None:
    if state_dir is None and policy.privacy is not None and not dry_run:
        raise InvalidInput("The site has a privacy budget. Pass --state-dir, to keep its ledger.")

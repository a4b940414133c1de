"""Local mechanisms at a real site, which keeps its own accounts and trusts no one else's.

This is for transports, such as the HTTP adapter. The site's ledger has one account for each
mechanism, for all runs together.

With `epsilon` alone, the noise is calibrated as if the run had the whole budget. If both the site
and the run have `ExampleDP`, one DP-SGD runs, with the site's settings unless the run's `epsilon`
is smaller.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, msgpack, structs

from fedcore.errors import FedcoreWarning, InvalidInput, InvalidUpdate, PolicyRefused
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Broadcast, Notice
from fedcore.ports.plan import ENDLESS
from fedcore.ports.stage import Capability, Stage, Workload, capabilities_of
from fedcore.privacy.account import Account
from fedcore.privacy.accountant import Releases, multiplier_for
from fedcore.privacy.clipping import Clip
from fedcore.privacy.compatibility import require
from fedcore.privacy.example.mechanism import DPSGD, ExampleDP, PaidTurn
from fedcore.privacy.ledger import Ledger
from fedcore.privacy.local import SENSITIVITY, LocalDP, LocalNoise, SiteNoise
from fedcore.privacy.secure import messages

__all__ = ["BudgetSpent", "SitePrivacy", "invited_threshold"]

Limit = tuple[float | None, float | None]
"""The most epsilon, and its delta."""


class BudgetSpent(PolicyRefused):
    """Another turn would pass the budget, so the site retires."""


class _InForce(Struct, frozen=True, kw_only=True):
    name: str
    place: int
    price: Callable[[Broadcast], Releases]
    """Of a turn."""
    limits: list[tuple[str, float | None, float]]
    """Each is a rule of the policy, an epsilon and a delta. The first is the one to report."""


class SitePrivacy:
    """The local mechanisms of one run at a site: its own, and those of the run that it pays for.

    Run its `setup`, which is the given one with the site's stages added.

    Args:
        setup: The run as the coordinator describes it, with this site's data.
        folder: Where the ledger is kept. None keeps it in memory.
        own: The site's own mechanism.
        required: The mechanisms that the run must have, each with the most epsilon and its delta.

    Raises:
        PolicyRefused: The run does not fit.
    """

    def __init__(
        self,
        setup: WorkerConfig,
        folder: Path | None,
        own: LocalDP | ExampleDP | None = None,
        required: Mapping[str, Limit] | None = None,
    ) -> None:
        self._given = setup
        self._ledger = Ledger(folder)
        self._own = own
        self._required = dict(required or {})
        self._stages = list(setup.terms.stages)
        self._in_force: list[_InForce] = []
        rule = "require" if own is None and required else "privacy"
        try:
            self._add_example_dp(own if isinstance(own, ExampleDP) else None)
            self._add_local_dp(own if isinstance(own, LocalDP) else None)
            if self._in_force:
                require("A local mechanism", "dp_accounting", "cryptography")
                _check_stages(self._stages)
        except PolicyRefused:
            raise
        except InvalidInput as error:
            raise PolicyRefused(rule, str(error)) from None
        self.setup = self._protected() if self._in_force else setup
        if self._in_force and folder is None and own is None and not required:
            told = Notice(
                "ledger-in-memory",
                "This site has no state_dir, so it forgets what ExampleDP has spent when it "
                "restarts or joins another run. Give it one.",
            )
            warnings.warn(FedcoreWarning(told.message, told.code), stacklevel=1)

    def charge(self, notes: dict[int, bytes], broadcast: Broadcast) -> dict[int, bytes]:
        """Pay for a training turn, durably, before it runs. Returns the notes to run it with."""
        if not self._in_force:
            return notes
        turns, notes = [(each, each.price(broadcast)) for each in self._in_force], dict(notes)
        with self._ledger.changing() as accounts:
            for each, turn in turns:
                account = accounts.get(each.name, Account())
                for rule, epsilon, delta in each.limits:
                    if not account.affords(turn, epsilon, delta):
                        raise BudgetSpent(rule, "the site's privacy budget is spent.")
                accounts[each.name] = account.plus(turn)
                if each.name == "ExampleDP":
                    notes[each.place] = msgpack.encode(PaidTurn(turn))
        return notes

    def spent(self) -> list[dict[str, Any]]:
        """Report what each mechanism has spent. Keep it at the site: the rates show its size."""
        accounts = self._ledger.read() if self._in_force else {}
        found = []
        for each in self._in_force:
            account, (_, budget, delta) = accounts.get(each.name, Account()), each.limits[0]
            epsilon = account.epsilon(delta)
            facts = {"epsilon": epsilon if epsilon < math.inf else "inf", "budget": budget}
            charges = [structs.asdict(charge) for charge in account.charges]
            found.append({"name": each.name, **facts, "delta": delta, "charges": charges})
        return found

    def _add_example_dp(self, own: ExampleDP | None) -> None:
        theirs = self._only(DPSGD, "ExampleDP")
        if theirs is None and own is None:
            return
        require("ExampleDP", "opacus")
        setup, stages, limits = self._given, self._stages, self._limits("ExampleDP", own)
        if theirs is not None:
            given: Any = stages[theirs]
            names = ("clip", "epsilon", "delta", "noise_multiplier", "epochs", "steps")
            run = ExampleDP(**{name: getattr(given, name) for name in names})
            run.check_task(setup.task, setup.model, {})
            stage = DPSGD.of(run, min(max(given.turns, 1), ENDLESS))
            limits.append(("privacy", run.epsilon, run.delta))
        if own is not None:
            own.check_task(setup.task, setup.model, {})
            # One DP-SGD serves both. The smaller budget sets the noise, and both are enforced.
            if theirs is None or (run.epsilon or math.inf) >= (own.epsilon or 0):
                stage = DPSGD.of(own, self._rounds(own))
        if "ExampleDP" in self._required and stage.noise_multiplier == 0:
            raise PolicyRefused("require", "the run's ExampleDP adds no noise.")
        place = len(stages) if theirs is None else theirs
        stages[place : place + 1] = [stage]
        (data,) = (setup.clients or {}).values()

        def shape(config: Mapping[str, Any]) -> tuple[float, int]:
            sampling = stage.sampling(Workload(task=setup.task, data=data, config=config))
            return sampling.rate, sampling.steps

        def price(broadcast: Broadcast) -> Releases:
            return stage.price(*shape(broadcast.config))

        shape({})  # Data that cannot be sampled is refused now.
        self._in_force.append(_InForce(name="ExampleDP", place=place, price=price, limits=limits))

    def _add_local_dp(self, own: LocalDP | None) -> None:
        limits = self._limits("LocalDP", own)
        if own is not None:
            if (multiplier := own.noise_multiplier) is None:
                assert own.epsilon is not None
                rounds = self._rounds(own)
                multiplier = SENSITIVITY * multiplier_for(own.epsilon, 1, rounds, own.delta)
            place, local = len(self._stages), own.buffers == "local"
            self._stages.append(
                SiteNoise(clip=own.clip, noise_multiplier=multiplier, local_buffers=local)
            )
        elif "LocalDP" in self._required:
            place, multiplier = self._only(LocalNoise, "LocalDP") or 0, None
            stage: Any = self._stages[place]
            run = LocalDP(clip=stage.clip, delta=stage.budget.delta, noise_multiplier=1)
            limits.append(("require", None, run.delta))
            # Clipped first, an update of NaN is not rejected before the run's stage can noise it.
            self._stages.append(SiteNoise(clip=run.clip, noise_multiplier=0))
        else:
            return

        def price(broadcast: Broadcast) -> Releases:
            noise = _announced(broadcast, place) if multiplier is None else multiplier
            return Releases(noise / SENSITIVITY, 1.0, 1)

        self._in_force.append(_InForce(name="LocalDP", place=place, price=price, limits=limits))

    def _only(self, kind: type[Stage], name: str) -> int | None:
        """The place of the run's stage for this mechanism."""
        places = [place for place, stage in enumerate(self._stages) if isinstance(stage, kind)]
        if len(places) > 1:
            raise InvalidInput(f"the run has {name} twice.")
        if not places and name in self._required and name != type(self._own).__name__:
            raise PolicyRefused("require", f"the run has no {name}.")
        return places[0] if places else None

    def _limits(
        self, name: str, own: LocalDP | ExampleDP | None
    ) -> list[tuple[str, float | None, float]]:
        limits = [] if own is None else [("privacy", own.epsilon, own.delta)]
        epsilon, delta = self._required.get(name, (None, None))
        return limits if delta is None else [*limits, ("require", epsilon, delta)]

    def _rounds(self, own: LocalDP | ExampleDP) -> int:
        rounds = self._given.terms.rounds
        if not 0 < rounds < ENDLESS and own.noise_multiplier is None:
            raise InvalidInput(
                "the site spreads its budget over the run's rounds, which have no end. Set "
                "rounds, or give the site's mechanism a noise_multiplier too."
            )
        return rounds

    def _protected(self) -> WorkerConfig:
        terms = self._given.terms
        reports = terms.client_metrics and self._own is not None and self._own.client_metrics
        if self._own is None and not self._required:  # The run's own choice stands.
            reports = terms.client_metrics
        terms = structs.replace(
            terms, stages=tuple(self._stages), client_metrics=reports, dynamic_state=False
        )
        return structs.replace(self._given, terms=terms)


def _check_stages(stages: list[Stage]) -> None:
    """`Clip` adds only a vote, which follows from the update: unless that is still to be noised."""
    noised = not any(isinstance(stage, LocalNoise) for stage in stages)
    for stage in stages:
        noised |= isinstance(stage, LocalNoise)
        extras = Capability.ADDS_EXTRAS in capabilities_of(stage)
        if extras and not (noised and isinstance(stage, Clip)):
            raise InvalidInput(
                f"the run's {type(stage).__name__} sends more than the update, which the noise "
                "does not cover."
            )


def _announced(broadcast: Broadcast, place: int) -> float:
    given = broadcast.announced.get(place, {}).get("noise_multiplier")
    if given is None or given.numel() != 1 or not 1e-6 < float(given) < math.inf:
        raise PolicyRefused("require", "the run's LocalDP adds no noise.")
    return float(given)


def invited_threshold(message: bytes) -> int | None:
    """Give the threshold, if this message is an invitation to secure aggregation."""
    try:
        return int(messages.read(message, messages.Invitation).threshold)
    except InvalidUpdate:
        return None

"""The setting, and the stage that runs DP-SGD at a client and keeps a simulation's accounts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from msgspec import Meta, MsgspecError, Struct, convert, msgpack, structs, to_builtins
from torch import Tensor, nn

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput, InvalidTask, RoundAborted
from fedcore.events import PrivacySpent
from fedcore.formats import identifier
from fedcore.ports.batching import DeclaresBatching
from fedcore.ports.model import as_given
from fedcore.ports.plan import Plan
from fedcore.ports.stage import (
    Capability,
    ClientContext,
    InteractiveStage,
    ServerContext,
    Workload,
)
from fedcore.ports.store import EventStore
from fedcore.ports.task import Task
from fedcore.privacy.account import Account
from fedcore.privacy.accountant import Releases, multiplier_for
from fedcore.privacy.budget import FORMAT, last_charge
from fedcore.privacy.compatibility import refuse, require
from fedcore.privacy.example.descent import PrivateDescent
from fedcore.privacy.example.gradients import check_layers
from fedcore.privacy.example.sampling import PoissonLoader, Sampling
from fedcore.privacy.gaussian import GaussianMechanism
from fedcore.privacy.primitives import Keystream
from fedcore.privacy.randomness import KeyDeriver, salt_of, with_noise
from fedcore.privacy.repeats import Repeats
from fedcore.settings.checks import whole_number
from fedcore.work.seeding import seed_secretly


class ExampleDP(GaussianMechanism, frozen=True, kw_only=True):
    """Hides each row of a client's data, from the server too, by DP-SGD (Abadi et al., 2016).

    Each step draws its batch by secret coins, clips every row's gradient to `clip`, adds noise to
    their sum and divides it by the batch size. As in Opacus, a pass has as many batches as a plain
    loader's, and each row is in each batch with a chance of one over that number. Clients report no
    loss, count or test result, and so count equally; test on `test_data`.

    **The budget.** Each client has the whole budget for its own rows, and noise that is calibrated
    to its own size. With a `cohort`, that allows for two standard deviations more than a client's
    expected number of turns. A turn is charged before it runs, so it stays charged if it fails, is
    rejected or is lost in a crash. A client that cannot pay for another turn retires with a
    warning, and the run goes on until too few are left for its quorum. `FedBuff(real_time=True)` is
    refused, because a round's clients must be known to be charged.

    In a simulation, `PrivacySpent.epsilon` is the largest of the clients', and
    `details["accounts"]` has each client's noise, rate and steps. Every round logs all accounts,
    which suits up to some thousands of clients. A real site pays from its own ledger and sets the
    noise itself. The coordinator hears neither its rate nor its steps, and logs no `PrivacySpent`.

    **Your own loop.** The trainer gets a `DataLoader` of secret batches in place of its data, and
    each `backward()` leaves the private gradient in place of the true one. So any torch optimizer,
    schedule or further clipping works unchanged. The rows' gradients come from Opacus's formulas,
    and take as much memory as one model for each row of a batch.

    `cross_entropy` and `nll_loss` become a mean of each row's own loss: class weights count
    relative to their own mean, and each row is averaged over its own targets. A penalty on the
    weights inside the loss is dropped with a warning, so give it as `weight_decay`.

    What would get around the noise is refused:

    - BatchNorm, unless it is frozen and in eval mode, and torch's recurrent and attention layers.
      `opacus.validators.ModuleValidator.fix(model)` replaces them.
    - A layer whose input does not have the rows on its first axis. Expand shared inputs, such as
      positions, to the batch.
    - Streams, ready batches and weighted samplers. Give a `Dataset` or a plain `DataLoader`.
    - A loader of the trainer's own, other than one `backward()` for each batch, or stopping early.
    - Weights or buffers that change outside an optimizer's step, as in scikit-learn.
    - A loss that is a sum. Use the mean.
    - A `GradScaler`, and `LocalSGD` with `class_weights="balanced"`, `drop_last` or fp16. Use fixed
      class weights, and bf16.

    The trainer is trusted in what cannot be seen from outside. **A row's loss must depend on that
    row alone**, which rules out contrastive losses, statistics of the batch, and padding that
    changes the outputs. The learning rate must not follow the loss.
    """

    epochs: int | None = None
    """For a loop of your own: how many passes over its loader a turn makes. The default is 1.
    `LocalSGD` knows its own."""
    steps: int | None = None
    """In place of `epochs`: how many steps a turn takes. A pass then has that many batches."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epochs", "steps"):
            if (value := getattr(self, name)) is not None:
                structs.force_setattr(self, name, whole_number(name, value, at_least=1))
        if self.epochs and self.steps:
            raise InvalidInput("Give ExampleDP epochs or steps, not both.")

    def adapt(self, plan: Plan) -> Plan:
        """Add DP-SGD and its accounts to a plan. The engine calls this."""
        plan = self._prepare(plan)
        require("ExampleDP", "opacus")
        # A client is seldom drawn more than two deviations above the mean.
        share = min((plan.cohort or plan.population) / plan.population, 1)
        turns = plan.rounds * share + 2 * math.sqrt(plan.rounds * share * (1 - share))
        stage = AccountedDPSGD(
            **structs.asdict(DPSGD.of(self, min(math.ceil(turns), plan.rounds))),
            population=plan.population,
            quorum=plan.quorum,
        )
        return structs.replace(
            plan, protection=(*plan.protection, stage), stopping=(*plan.stopping, stage)
        )

    def check_task(self, task: Task, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Refuse a task or a model that DP-SGD cannot train. The engine calls this."""
        if not isinstance(given := as_given(model), nn.Module):
            raise refuse(
                "ExampleDP", given, "it needs torch's gradients. Use a torch model, or LocalDP"
            )
        check_layers(model)
        if isinstance(task, DeclaresBatching):
            task.batching(config)
            if self.epochs or self.steps:
                raise InvalidInput(
                    f"{type(task).__name__} knows its own epochs and steps. Set them there, and "
                    "not in ExampleDP."
                )


class PaidTurn(Struct, frozen=True):
    """The stage's note to a client. It never crosses the network: a site writes its own."""

    releases: Releases
    draw: str = ""
    """Under a key, what sets this turn's random numbers apart."""


@identifier("DPSGD")
class DPSGD(InteractiveStage, frozen=True, kw_only=True):
    """The client's half. Its turns are paid for by a site's ledger, or by the subclass."""

    capabilities = Capability.WRAPS_TRAINING | Capability.NOISES

    clip: float
    epsilon: float | None
    delta: float
    noise_multiplier: float | None
    turns: int
    """How many turns the noise is calibrated for."""
    epochs: int | None = None
    steps: int | None = None
    deriver: KeyDeriver | None = None
    """No plain value, so it can reach the workers of a simulation but never a real site."""

    @staticmethod
    def of(given: ExampleDP, turns: int) -> "DPSGD":
        epsilon, multiplier = given.epsilon, given.noise_multiplier
        return DPSGD(
            clip=float(given.clip),
            epsilon=None if epsilon is None else float(epsilon),
            delta=float(given.delta),
            noise_multiplier=None if multiplier is None else float(multiplier),
            turns=turns,
            epochs=given.epochs,
            steps=given.steps,
            deriver=None if given.key is None else KeyDeriver(given.key),
        )

    def settings(self) -> dict[str, Any]:
        """Without the turns: a run may be extended."""
        names = ("clip", "epsilon", "delta", "noise_multiplier")
        return {name: getattr(self, name) for name in names}

    def sampling(self, workload: Workload) -> Sampling:
        return Sampling.of(workload, self.epochs, self.steps)

    def price(self, rate: float, steps: int) -> Releases:
        """Of one turn."""
        if (multiplier := self.noise_multiplier) is None:
            assert self.epsilon is not None
            multiplier = multiplier_for(self.epsilon, rate, max(steps * self.turns, 1), self.delta)
        return Releases(multiplier, rate, steps)

    @contextmanager
    def training(self, visit: ClientContext) -> Iterator[None]:
        workload, deriver = visit.workload, self.deriver or KeyDeriver()
        sampling = self.sampling(workload)
        note = msgpack.decode(visit.note, type=PaidTurn) if visit.note else None
        if not note or (note.releases.rate, note.releases.count) != (sampling.rate, sampling.steps):
            raise InvalidTask(
                "ExampleDP has not paid for this turn's steps. A client's data must have the same "
                "length each time it is loaded."
            )
        deviation = note.releases.multiplier * self.clip
        turn = (note.draw, str(visit.context.client), deviation, sampling.rate)

        def add_noise(summed: Tensor, step: int) -> Tensor:
            key = deriver.key_for({"": summed}, "noise", *turn, step)
            return with_noise(summed, deviation, Keystream(key))

        loader = PoissonLoader(sampling, Keystream(deriver.key("batches", *turn)))
        workload.data = structs.replace(workload.data, train=loader)
        # With known dropout masks, one more row would change the others' by shifting their places.
        seed_secretly(deriver.key("generators", *turn), visit.context.device, ())
        with PrivateDescent(visit, sampling, loader, self.clip, add_noise).enforced():
            yield


class _ClientAccounts(Struct, frozen=True):
    """The details of a `PrivacySpent`. The last one holds all that was ever spent."""

    accounts: dict[str, Account] = {}
    paid: dict[str, Releases] = {}
    """This round's turns."""


_Shape = tuple[Annotated[float, Meta(gt=0, le=1)], Annotated[int, Meta(ge=0)]]
"""A turn's sampling rate and steps."""


def _shape(reply: bytes) -> _Shape | None:
    try:
        return msgpack.decode(reply, type=_Shape)
    except MsgspecError:
        return None


@identifier("AccountedDPSGD")
class AccountedDPSGD(DPSGD, frozen=True, kw_only=True):
    """Asks each client what its turn will take, and charges that to the log before it trains.

    A real site gives no answer, since it keeps its own ledger.
    """

    capabilities = Capability.BRIEFS | Capability.ANSWERS

    population: int
    quorum: int

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"population": self.population}

    def answer_from(self, message: bytes, workload: Workload) -> bytes:
        try:
            sampling = self.sampling(workload)
        except InvalidInput:  # Its turn will fail with this error, and cost nothing.
            return b""
        return msgpack.encode((sampling.rate, sampling.steps))

    def brief(self, cohort: Sequence[ClientId], server: ServerContext) -> Mapping[ClientId, bytes]:
        replies, repeats = server.ask(dict.fromkeys(cohort, b"\x01")), Repeats(self.deriver)
        shapes = {client: shape for client, reply in replies.items() if (shape := _shape(reply))}
        release = repeats.mark_of(server.weights)
        earlier = repeats.of(server, release)
        free = convert(earlier.details, _ClientAccounts).paid if earlier else {}
        before = self._ledger(server.store).accounts
        paid: dict[str, Releases] = {}
        charged: dict[str, Account] = {}
        retired: dict[str, Account] = {}
        for client, shape in shapes.items():
            name, turn = str(client), self.price(*shape)
            account = before.get(name, Account())
            if name in free and shape == (free[name].rate, free[name].count):
                paid[name] = free[name]
            elif account.affords(turn, self.epsilon, self.delta):
                paid[name], charged[name] = turn, account.plus(turn)
            else:
                retired[name] = structs.replace(account, last=turn)
                self._warn_retired(client, account, turn, server)
        admitted = [c for c in cohort if c in replies and str(c) not in retired]
        if too_few := len(admitted) < self.quorum:
            paid, charged = {}, {}
        if (accounts := before | retired | charged) != before or paid:
            spent = max(account.epsilon(self.delta) for account in set(accounts.values()))
            ledger = to_builtins(_ClientAccounts(accounts, paid))
            details = {"format": FORMAT, **ledger, **repeats.marks(server, release)}
            server.record(PrivacySpent(spent, self.delta, details))
            server.log("epsilon", spent)
        if too_few:
            raise RoundAborted(
                f"{len(admitted)} clients can train, below the quorum of {self.quorum}"
            )
        draw = " ".join((str(server.round), release, *salt_of(server.store)))
        notes = {name: msgpack.encode(PaidTurn(turn, draw)) for name, turn in paid.items()}
        return {client: notes.get(str(client), b"") for client in admitted}

    def stopping(self, round: int, store: EventStore) -> str | None:
        if self.epsilon is None or Repeats(self.deriver).earlier(round + 1, store):
            return None
        ledger = self._ledger(store)
        left = self.population - len(ledger.accounts)
        for account in ledger.accounts.values():
            if left >= max(self.quorum, 1):
                break
            assert account.last is not None
            turn = self.price(account.last.rate, account.last.count)
            left += turn.count > 0 and account.affords(turn, self.epsilon, self.delta)
        if not ledger.accounts or left >= max(self.quorum, 1):
            return None
        return (
            f"the privacy budget is spent: {f'only {left}' if left else 'none'} of the clients "
            f"can take another turn within epsilon={self.epsilon:g}"
        )

    def _warn_retired(
        self, client: ClientId, account: Account, turn: Releases, server: ServerContext
    ) -> None:
        after = account.plus(turn).epsilon(self.delta)
        server.warn(
            "client-retired",
            f"Client {client!r} takes no more turns: another would bring its epsilon to "
            f"{after:.4g}, of a budget of {self.epsilon:g}. The run goes on without such clients. "
            "For more turns, a run needs more noise or a larger epsilon from its start.",
        )

    def _ledger(self, store: EventStore) -> _ClientAccounts:
        last = last_charge(store)
        return convert(last.details, _ClientAccounts) if last else _ClientAccounts()

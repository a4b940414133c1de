"""A site's own ledger, and a trainer's own Opacus."""

import os
import signal
import sqlite3
from contextlib import closing

import pytest
import torch
from msgspec import structs
from opacus import PrivacyEngine
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from fedcore import ClientData, FLTask, events, strategies
from fedcore.errors import FedcoreWarning, InvalidInput, NewerFormat, PolicyRefused
from fedcore.ports.executor import ProtocolConfig, WorkerConfig
from fedcore.ports.jobs import Assignment, Broadcast
from fedcore.ports.plan import Plan
from fedcore.privacy import LocalDP
from fedcore.privacy.example.mechanism import DPSGD
from fedcore.privacy.ledger import FILE
from fedcore.privacy.site import BudgetSpent, SitePrivacy
from fedcore.training import LocalSGD
from fedcore.weights.modules import layout_of, weights_of
from fedcore.work.client import ClientRunner
from fedcore.work.seeding import borrowed_globals, seed_secretly
from tests.adapters.http.rig import Rig
from tests.privacy.test_example import ROWS, dense, federation
from tests.privacy.test_example_budget import by_opacus, dp, killed, rows

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Secure RNG")

CPU = torch.device("cpu")
LAYOUT = layout_of(dense(), lambda name: False, ())
START = Broadcast(round=1, weights=weights_of(dense(), LAYOUT))


def offered(task=None, data=None, stages=(), rounds=4):
    terms = ProtocolConfig(seed=0, rounds=rounds, layout=LAYOUT, stages=stages, raw_updates=True)
    clients = {"a": data or rows(80)}
    return WorkerConfig(terms=terms, task=task or LocalSGD(), model=dense(), clients=clients)


def turn(setup, notes=None):
    with borrowed_globals(1, CPU):
        outcome, update = ClientRunner(setup).train(Assignment("a", notes=notes or {}), START)
    return outcome.problem or torch.cat([each.ravel() for each in update.trained.values()])


def test_the_ledger_has_every_turn_of_every_run_even_after_a_kill(tmp_path):
    def run(noise, turns, **config):
        site = SitePrivacy(offered(), tmp_path, own=dp(noise_multiplier=noise))
        for _ in range(turns):
            site.charge({}, structs.replace(START, config=config))
        return site

    run(2, 1)
    killed(lambda: run(2, 2) and os.kill(os.getpid(), signal.SIGKILL))
    (spent,) = run(1.5, 2, batch_size=20).spent()
    assert spent["epsilon"] == by_opacus((2, 1 / 8, 24), (1.5, 1 / 4, 8))


def test_a_runs_own_exampledp_is_paid_at_the_site_and_tells_nothing_of_its_size(tmp_path):
    common = {"task": LocalSGD(), "model": dense()}
    spent = []
    for names, rounds in ((["east"], 2), (["east", "north"], 2)):
        with Rig() as rig:
            url = rig.serve(coordinator := rig.coordinator())
            sites = [
                rig.join(url, n, data=rows(80), state_dir=tmp_path / n, **common) for n in names
            ]
            run = rig.start(coordinator, names, privacy=dp(epsilon=3), rounds=rounds, **common)
            store = run.result().store
            spent.append([site.result().reason for site in sites])
        accepted = [(each.client, each.examples) for each in store.events(events.UpdateAccepted)]
        assert accepted == [(names[-1], 1)] * 2
        assert not store.events(events.PrivacySpent)
    assert spent == [["completed"], ["retired", "completed"]]


def test_a_coordinator_cannot_name_the_noise_or_loosen_the_sites_budget(tmp_path):
    loose = DPSGD.of(dp(noise_multiplier=0), 1)
    site = SitePrivacy(offered(stages=(loose,), rounds=1), tmp_path, own=dp(epsilon=1))
    notes = site.charge({0: b"no noise"}, START)
    assert not torch.allclose(turn(site.setup, notes), turn(site.setup, notes), atol=0.05)
    assert site.spent()[0]["epsilon"] == pytest.approx(1, rel=0.01)
    with pytest.raises(BudgetSpent):
        site.charge({}, START)
    with pytest.raises(PolicyRefused, match="adds no noise"):
        SitePrivacy(offered(stages=(loose,)), tmp_path, required={"ExampleDP": (None, None)})
    loose = DPSGD.of(dp(epsilon=1e9, noise_multiplier=0.5), 1)
    with pytest.warns(FedcoreWarning, match="no state_dir"):
        SitePrivacy(offered(stages=(loose,)), None)
    fixed = SitePrivacy(offered(stages=(loose,)), None, own=dp(noise_multiplier=7))
    assert [stage.noise_multiplier for stage in fixed.setup.terms.stages] == [7]
    required = SitePrivacy(
        offered(stages=(loose,)), tmp_path / "b", required={"ExampleDP": (1, 1e-5)}
    )
    with pytest.raises(BudgetSpent, match="rule require"):
        required.charge({}, START)


@pytest.mark.parametrize("own", [dp(epsilon=1), LocalDP(epsilon=1, delta=1e-5, clip=1)], ids=repr)
def test_a_stage_that_sends_the_loss_is_refused(own, tmp_path):
    with pytest.raises(PolicyRefused, match="more than the update"):
        SitePrivacy(offered(stages=strategies.QFedAvg(1, 0.1).stages), tmp_path, own=own)


@pytest.mark.parametrize(("move", "norm"), [(100, 0.5), (torch.nan, 0)])
def test_a_sites_own_localdp_clips_and_never_fails_on_what_it_trained(move, norm, tmp_path):
    def train(model, data):
        model[0].weight.data += move

    own = LocalDP(noise_multiplier=0, delta=1e-5, clip=0.5)
    sent = turn(SitePrivacy(offered(FLTask(train)), tmp_path, own=own).setup)
    start = torch.cat([each.ravel() for each in START.weights.values()])
    assert (sent - start).norm().item() == pytest.approx(norm, abs=1e-5)


def test_a_required_localdp_is_not_told_of_an_update_of_nan(tmp_path):
    plan = Plan(rounds=1, population=1, cohort=None, strategy=strategies.FedAvg())
    stages = LocalDP(noise_multiplier=1, delta=1e-5, clip=1).adapt(plan).stages
    task = FLTask(lambda model, data: model[0].bias.data.fill_(torch.nan).sum())
    site = SitePrivacy(offered(task, stages=stages), tmp_path, required={"LocalDP": (None, None)})
    noise = structs.replace(START, announced={0: {"noise_multiplier": torch.tensor(1.0)}})
    with borrowed_globals(1, CPU):
        outcome, update = ClientRunner(site.setup).train(Assignment("a"), noise)
    assert (outcome.status, update.delta["0.weight"].std() > 0.4) == ("done", True)


def test_a_ledger_that_cannot_be_read_releases_nothing(tmp_path):
    site = SitePrivacy(offered(), tmp_path, own=dp(noise_multiplier=1))
    site.charge({}, START)
    with closing(sqlite3.connect(tmp_path / FILE)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(NewerFormat):
        site.charge({}, START)
    (tmp_path / FILE).write_bytes(b"damaged" * 100)
    with pytest.raises(InvalidInput, match="Nothing is released without it"):
        site.charge({}, START)


def with_opacus(*, copy=False, seed_after=False, **more):
    def train(model, data):
        torch.manual_seed(0)
        own = ModuleValidator.fix(model) if copy else model
        _, optimizer, data = PrivacyEngine().make_private(
            module=own,
            optimizer=torch.optim.SGD(own.parameters(), 0.1),
            data_loader=data,
            **{"noise_multiplier": 1, "max_grad_norm": 1} | more,
        )
        if seed_after:
            torch.manual_seed(0)
        for x, y in data:
            optimizer.zero_grad()
            cross_entropy(own(x), y).backward()
            optimizer.step()
        model.load_state_dict(own.state_dict())

    return FLTask(train)


def unwrapped(model, data):
    """It brings each row's gradient by itself, so that Opacus never wraps the model."""
    settings = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 1}
    optimizer = DPOptimizer(torch.optim.SGD(model.parameters(), 0.1), **settings)
    for parameter in model.parameters():
        parameter.grad_sample = torch.zeros(1, *parameter.shape)
    optimizer.step()


@pytest.mark.parametrize(
    "task",
    [with_opacus(), with_opacus(copy=True), with_opacus(noise_multiplier=0), FLTask(unwrapped)],
    ids=["noise", "copy", "batches", "unwrapped"],
)
def test_a_trainers_own_opacus_is_secret_at_a_site_and_warned_of_in_a_simulation(task):
    loader = DataLoader(ROWS, 8, shuffle=True, generator=torch.Generator())
    setup = offered(task, ClientData(train=loader))
    assert not torch.allclose(turn(setup), turn(setup), atol=1e-6)
    first, second = (federation(task, None, loader).run() for _ in range(2))
    assert first.weights_sha256 == second.weights_sha256
    assert "seeded-noise" in [each.code for each in first.warnings]


def test_a_trainer_that_seeds_opacuss_noise_sends_nothing():
    setup = offered(with_opacus(seed_after=True), ClientData(train=DataLoader(ROWS, 8)))
    assert "Remove the call of manual_seed" in turn(setup)


def test_other_trainers_keep_the_seed_at_a_site():
    assert torch.equal(turn(offered()), turn(offered()))


def test_a_secret_state_is_none_that_a_seed_gives():
    with borrowed_globals(1, CPU):
        seed_secretly(b"a key", CPU, ())
        drawn = torch.rand(4)
        torch.manual_seed(torch.initial_seed())
        assert not torch.equal(drawn, torch.rand(4))

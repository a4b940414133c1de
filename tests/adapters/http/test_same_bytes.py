"""Sites give what the simulation gives."""

import anyio
import pytest
import torch
from msgspec import structs

from fedcore import ClientData, FedcoreWarning, compression, events, executors, privacy, strategies
from fedcore.errors import InvalidInput, InvalidTask, RunFailed
from fedcore.ports.stage import Stage
from fedcore.weights import weights_sha256
from fedcore_adapters.http import join
from tests.adapters.http.relay import Relay
from tests.adapters.http.rig import (
    NAMES,
    TASK,
    TOKENS,
    data_of,
    net,
    rows,
    simulate,
    task_that,
    until,
)


def metrics_of(result):
    return [event.metrics for event in result.store.events(events.RoundCompleted)]


def run_at_sites(rig, names=NAMES, site={}, **settings):  # noqa: B006
    coordinator = rig.coordinator()
    sites = rig.join_all(rig.serve(coordinator), names, **site)
    return rig.start(coordinator, names, **settings).result(), [each.result() for each in sites]


SETTINGS = {
    "FedAvg": lambda: {"config": lambda round: {"lr": 0.2 / round}},
    "sampled": lambda: {"cohort": 2},
    "central test": lambda: {"test_data": rows(99, 20)},
    "FedAvgM": lambda: {"strategy": strategies.FedAvgM()},
    "FedAdam": lambda: {"strategy": strategies.FedAdam()},
    "FedYogi": lambda: {"strategy": strategies.FedYogi()},
    "FedAdagrad": lambda: {"strategy": strategies.FedAdagrad()},
    "FedProx": lambda: {"strategy": strategies.FedProx(mu=0.1)},
    "Scaffold": lambda: {"strategy": strategies.Scaffold()},
    "FedNova": lambda: {"strategy": strategies.FedNova()},
    "FedBuff": lambda: {"strategy": strategies.FedBuff(buffer=2), "rounds": 5},
    "Median": lambda: {"strategy": strategies.Median()},
    "TrimmedMean": lambda: {"strategy": strategies.TrimmedMean(fraction=0.25)},
    "Krum": lambda: {"strategy": strategies.Krum(faulty=0)},
    "FedBN": lambda: {"strategy": strategies.FedBN()},
    "EMA": lambda: {"strategy": strategies.FedAvg() | strategies.EMA(decay=0.5)},
    "compressed": lambda: {"compression": [compression.TopK(0.3), compression.Quantize(4)]},
    "secure aggregation": lambda: {"privacy": privacy.SecureAggregation(threshold=3)},
}


@pytest.mark.parametrize("case", SETTINGS)
def test_sites_give_the_weights_and_metrics_of_the_simulation(rig, case):
    names = list(TOKENS)
    expected = simulate(names, **SETTINGS[case]())
    result, parts = run_at_sites(rig, names, **SETTINGS[case]())
    assert weights_sha256(result.weights) == weights_sha256(expected.weights)
    assert weights_sha256(result.weights) != weights_sha256(net().state_dict())
    assert metrics_of(result) == metrics_of(expected)
    assert not result.store.events(events.ClientFailed, events.UpdateRejected)
    assert [(part.client, part.reason) for part in parts] == [(n, "completed") for n in names]
    assert {weights_sha256(part.weights) for part in parts} == {weights_sha256(result.weights)}


def test_by_default_trainers_and_the_central_test_run_in_workers(rig):
    settings = {"test_data": rows(99, 20), "model": net(40_001), "rounds": 2}
    coordinator = rig.coordinator(executor=None)
    site = rig.join(rig.serve(coordinator), "east", executor=None, model=net(40_001))
    result = rig.start(coordinator, ["east"], **settings).result()
    expected = simulate(["east"], **settings)
    assert weights_sha256(site.result().weights) == weights_sha256(expected.weights)
    assert metrics_of(result) == metrics_of(expected)


def test_a_site_runs_under_trio(rig):
    coordinator = rig.coordinator()
    url, run = rig.serve(coordinator), rig.start(coordinator, ["east"])
    settings = {"task": TASK, "model": net(), "data": data_of("east"), "token": TOKENS["east"]}
    part = anyio.run(lambda: join(url, executor=executors.InProcess(), **settings), backend="trio")
    assert weights_sha256(part.weights) == weights_sha256(run.result().weights)


def test_progress_arrives_once_and_in_order(rig):
    def chatter(context):
        for step in range(450):
            context.log("count", step)

    result, _ = run_at_sites(rig, ["east"], {"task": task_that(chatter)}, rounds=1)
    logged = [e.value for e in result.store.events(events.MetricRecorded) if e.name == "count"]
    assert logged == list(range(450))


def test_weights_travel_as_differences_and_updates_count_their_encoded_size(rig):
    coordinator, width = rig.coordinator(), 20_000
    raw = sum(tensor.nbytes for tensor in net(width).state_dict().values())
    relay = rig.enter_context(Relay(rig.serve(coordinator)))
    site = rig.join(relay.url, "east", model=net(width))
    result = rig.start(coordinator, ["east"], model=net(width), config={"lr": 1e-5}).result()
    site.result()
    sizes = [event.bytes for event in result.store.events(events.UpdateAccepted)]
    assert relay.received < 3 * 0.5 * raw
    assert 0.95 * relay.sent < sum(sizes) < relay.sent < 3 * 0.5 * raw


class Halve(Stage, frozen=True):
    factor: float = 0.5

    def send(self, update, visit):
        return structs.replace(update, delta={n: t * self.factor for n, t in update.delta.items()})


class ServerSecret(Stage, frozen=True):
    key: str = "do-not-send-this"

    def step(self, delta, total, server):
        return delta


def test_a_site_builds_stages_from_its_own_classes_and_sees_no_server_half(rig):
    strategy, seen = strategies.FedAvg() | Halve(factor=0.25) | ServerSecret(), []
    site = {"stages": [Halve], "approve": lambda stages: not seen.append(stages)}
    result, _ = run_at_sites(rig, ["east"], site, strategy=strategy)
    assert seen == [[Halve(factor=0.25)]]
    assert weights_sha256(result.weights) == weights_sha256(
        simulate(["east"], strategy=strategy).weights
    )


def frozen_net(value):
    model = net()
    model[0].bias.requires_grad_(False).fill_(value)
    return model


@pytest.mark.parametrize(
    ("site", "run", "words"),
    [
        ({"model": net(14)}, {}, r"'0.weight' has shape and dtype float32\[14, 7\], not"),
        ({"model": net().double()}, {}, "float64"),
        ({"model": frozen_net(1)}, {"model": frozen_net(2)}, "frozen tensors have other values"),
        ({}, {"strategy": strategies.FedAvg() | Halve()}, "stage 'Halve'.*stages="),
        ({"approve": lambda stages: False}, {}, "does not approve"),
    ],
)
def test_a_mismatch_is_named_on_joining_and_costs_no_round(rig, site, run, words):
    coordinator = rig.coordinator()
    url, running = rig.serve(coordinator), rig.start(coordinator, ["east"], **run)
    with pytest.raises(InvalidInput, match=words):
        rig.join(url, "east", **site).result()
    rig.join(url, "east", stages=[Halve], model=run.get("model", net()))
    assert len(running.result().store.events(events.UpdateAccepted)) == 3


def test_a_config_that_the_sites_trainer_cannot_take_is_named(rig):
    coordinator = rig.coordinator(wait=0, patience=8)
    site = rig.join(rig.serve(coordinator), "east", task=task_that(print))
    run = rig.start(coordinator, ["east"], config={"lr": 0.1})
    with pytest.raises(InvalidTask, match="lr"):
        site.result()
    with pytest.raises(RunFailed, match=r"No site joined.*has the key 'lr'"):
        run.result()


def test_a_config_that_cannot_travel_is_refused(rig):
    with pytest.raises(InvalidInput, match="cannot be sent to sites"):
        rig.start(rig.coordinator(), config={"lr": torch.optim.SGD}).result()


def test_a_client_without_a_token_is_refused_before_any_round(rig):
    with pytest.raises(InvalidInput, match="'nowhere' has no token"):
        rig.start(rig.coordinator(), ["east", "nowhere"]).result()


def test_one_coordinator_serves_one_run_after_another(rig, simulated):
    coordinator = rig.coordinator()
    url = rig.serve(coordinator)
    for _ in range(2):
        sites = rig.join_all(url, NAMES[1:])
        run = rig.start(coordinator)
        until(lambda: len(coordinator.connected()) == 2)
        with pytest.raises(InvalidInput, match="in use by another run"):
            rig.start(coordinator).result()
        sites.append(rig.join(url, NAMES[0]))
        assert weights_sha256(run.result().weights) == weights_sha256(simulated.weights)
        assert [site.result().rounds for site in sites] == [3, 3, 3]


@pytest.mark.parametrize("mechanism", [privacy.CentralDP, privacy.LocalDP])
def test_private_runs_work_at_sites(rig, mechanism):
    protection = mechanism(noise_multiplier=0.5, delta=1e-3, clip=1, buffers="local")
    result, _ = run_at_sites(rig, privacy=protection, rounds=2)
    assert not result.store.events(events.ClientFailed, events.UpdateRejected)
    assert result.store.last(events.PrivacySpent).round == 2


def test_dynamic_state_and_tied_names_cross_the_wire(rig):
    def build():
        model = net()
        model[2].again = model[0].bias
        model.register_buffer("lowest", torch.tensor(torch.inf))
        model.register_forward_pre_hook(
            lambda layer, inputs: setattr(layer, "lowest", layer.lowest.min(inputs[0].min()))
        )
        return model

    result, parts = run_at_sites(rig, site={"model": build()}, model=build(), strict=True)
    assert result.weights_sha256 == simulate(model=build()).weights_sha256
    assert result.model.lowest.isfinite()
    (model := build()).load_state_dict(parts[0].weights)
    assert weights_sha256(model.state_dict()) == weights_sha256(result.model.state_dict())


def test_trouble_at_a_site_is_told_there_and_at_the_coordinator(rig):
    data = ClientData(train=iter([rows(0, 8).tensors] * 2))
    with pytest.warns(FedcoreWarning) as issued:
        result, _ = run_at_sites(rig, ["east"], site={"data": data}, rounds=1)
    (warning,) = result.warnings
    assert warning.code == "one-pass-data"
    assert warning.message.startswith("At the site 'east': ")
    assert [each.message.code for each in issued] == ["one-pass-data"] * 2

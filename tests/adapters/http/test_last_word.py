"""A coordinator tries to loosen each rule of a site's policy, and gets nothing for it."""

import re

import pandas as pd
import pytest
import torch
from msgspec import structs
from torch.utils.data import DataLoader

from fedcore import ClientData, FLTask, TrainResult
from fedcore.errors import PolicyRefused
from fedcore.privacy import ExampleDP, LocalDP
from fedcore.privacy.budget import Budget, Exposure
from fedcore.privacy.local import LocalNoise
from fedcore.privacy.secure.mechanism import Masking
from fedcore.privacy.secure.messages import Invitation, write
from fedcore.strategies import Scaffold
from fedcore.training import LocalSGD, mlp
from fedcore.work import notice
from fedcore_adapters.http import SitePolicy
from tests.adapters.http.rig import rows, task_that
from tests.adapters.http.scripted import Scripted

pytestmark = pytest.mark.filterwarnings("ignore::fedcore.FedcoreWarning")

SECRET = "record 4711"
OWN_NOISE = LocalDP(epsilon=4, delta=1e-5, clip=0.1)
NOISE = LocalNoise(
    clip=0.1,
    budget=Budget(epsilon=1, delta=1e-5, noise_multiplier=None, rounds=3, exposure=Exposure()),
)
REQUIRED_NOISE = {"name": "LocalDP", "epsilon": 1, "delta": 1e-5}
THRESHOLD = {"name": "SecureAggregation", "threshold": 3}


def masks(count):
    return Masking(count=count, fraction=None, neighbours=None, max_value=1.0, max_examples=100)


def noised(multiplier, *turns, **terms):
    announced = {0: {"noise_multiplier": torch.tensor(multiplier, dtype=torch.float64)}}
    return Scripted(*turns, stages=[NOISE], announced=announced, **terms)


def invitation(threshold):
    return {"kind": "ask", "notes": {0: write(Invitation(1, 5, threshold))}}


@pytest.fixture
def meet(rig, tmp_path):
    def meet(coordinator, policy, **site):
        site = {"state_dir": tmp_path, "policy": policy and SitePolicy(**policy), **site}
        return rig.join(rig.serve(coordinator), "east", **site).result()

    return meet


REFUSED = {
    "too few rows": ("min_rows", {"min_rows": 17}, lambda: Scripted({}), {}),
    "a small count of rows": ("min_cell", {"min_cell": 17}, lambda: Scripted({}), {}),
    "one step on one row": (
        "min_rows",
        {"min_rows": 10},
        lambda: Scripted({"config": {"steps": 1, "batch_size": 1}}),
        {"task": LocalSGD(drop_last=True)},
    ),
    "one step on the site's own small batch": (
        "min_rows",
        {"min_rows": 10},
        lambda: Scripted({"config": {"steps": 1}}),
        {"task": LocalSGD(), "data": DataLoader(rows(0, 16), batch_size=2)},
    ),
    "a trainer that used few of the rows": (
        "min_rows",
        {"min_rows": 10},
        lambda: Scripted({}),
        {"task": FLTask(lambda model, data: TrainResult(examples=3))},
    ),
    "a withheld column": (
        "withhold",
        {"withhold": ["hiv_status"]},
        lambda: Scripted({}),
        {"data": (pd.DataFrame({"age": [1], " HIV Status": [0]}), [0])},
    ),
    "columns that cannot be told": ("withhold", {"withhold": ["hiv"]}, lambda: Scripted({}), {}),
    **{
        f"config {config}": (
            "config",
            {"config": {"lr": (0.001, 0.5)}},
            lambda config=config, kind=kind: Scripted({"config": config, "kind": kind}),
            {},
        )
        for config, kind in [
            ({"lr": 0.6}, "train"),
            ({"lr": 0.0}, "test"),
            ({"lr": float("nan")}, "train"),
            ({"lr": None}, "train"),
            ({"lr": "0.1"}, "train"),
            ({"lr": torch.tensor(9.0)}, "train"),
            ({"lr": 0.1, "steps": 1}, "train"),
        ]
    },
    "no masks": ("require", {"require": ["SecureAggregation"]}, lambda: Scripted({}), {}),
    "a low threshold": (
        "require",
        {"require": [THRESHOLD]},
        lambda: Scripted(invitation(2), stages=[masks(2)]),
        {},
    ),
    "a lower threshold than it declared": (
        "require",
        {"require": [THRESHOLD]},
        lambda: Scripted(invitation(2), stages=[masks(3)]),
        {},
    ),
    "a stage behind the masks": (
        "require",
        {"require": ["SecureAggregation"]},
        lambda: Scripted({}, stages=[masks(3), *Scaffold().stages]),
        {},
    ),
    "no clip": ("require", {"require": ["CentralDP"]}, lambda: Scripted({}), {}),
    "no noise": ("require", {"require": [REQUIRED_NOISE]}, lambda: Scripted({}), {}),
    "noise of zero": ("require", {"require": ["LocalDP"]}, lambda: noised(0.0, {}), {}),
    "tensors beside the site's noise": (
        "privacy",
        {"privacy": OWN_NOISE},
        lambda: Scripted({}, stages=Scaffold().stages),
        {},
    ),
}


@pytest.mark.parametrize("attempt", REFUSED)
def test_a_run_that_does_not_fit_is_declined_with_its_rule_and_gets_nothing(attempt, meet):
    rule, policy, script, site = REFUSED[attempt]
    coordinator = script()
    with pytest.raises(PolicyRefused) as refusal:
        meet(coordinator, policy, **site)
    assert refusal.value.rule == rule
    assert coordinator.objections == [str(refusal.value)]
    assert coordinator.uploads == []


def test_every_turn_is_checked_and_not_only_the_first(meet):
    coordinator = Scripted({"config": {"lr": 0.5}}, {"config": {"lr": 0.51}}, {})
    with pytest.raises(PolicyRefused, match=r"lr=0\.51, which must be at most 0\.5"):
        meet(coordinator, {"config": {"lr": (None, 0.5)}})
    assert len(coordinator.updates) == 1


def test_masks_that_were_never_agreed_give_no_update(meet):
    coordinator = Scripted({}, invitation(3), {"remembers": True}, stages=[masks(None)])
    meet(coordinator, {"require": [THRESHOLD]})
    assert [report.status for report in coordinator.reports] == ["rejected", "done", "rejected"]
    assert coordinator.updates == []


def test_turns_are_capped_over_restarts_whatever_their_numbers(meet):
    first, second = Scripted({"round": 1}, {"round": 1}), Scripted({}, {}, {"round": 1})
    assert meet(first, {"max_turns": 3}).reason == "completed"
    part = meet(second, {"max_turns": 3})
    assert (len(first.updates), len(second.updates)) == (2, 1)
    assert (part.reason, second.objections) == ("retired", [part.problem] * 2)
    assert "max_turns" in part.problem


def test_a_coordinator_of_the_first_release_hears_the_rule_as_a_failed_turn(meet):
    coordinator = Scripted({}, {}, takes_refusals=False)
    part = meet(coordinator, {"max_turns": 1})
    assert [report.problem for report in coordinator.reports] == ["", part.problem]
    assert (part.reason, len(coordinator.updates)) == ("retired", 1)


def test_a_budget_that_setup_gives_needs_a_place_for_its_ledger_too(meet):
    coordinator, own = Scripted({}), {"policy": SitePolicy(privacy=OWN_NOISE)}
    with pytest.raises(ValueError, match="state_dir"):
        meet(coordinator, None, setup=lambda offer: own, state_dir=None)
    assert coordinator.uploads == []


def test_tests_are_capped_too_and_leave_the_turns_alone(meet):
    coordinator = Scripted(*[{"kind": "test"}] * 3, {})
    meet(coordinator, {"max_turns": 1})
    assert [bool(report.metrics) for report in coordinator.reports] == [True, True, False, True]
    assert "max_turns" in coordinator.reports[2].problem


def test_a_split_below_min_cell_is_not_tested(meet):
    coordinator = Scripted({"kind": "test"})
    data = ClientData(train=rows(0, 16), val=rows(1, 5), test=rows(2, 4))
    meet(coordinator, {"min_cell": 5}, data=data)
    (report,) = coordinator.reports
    assert (report.examples, list(report.metrics)) == ({"val": 5}, ["val"])


def quoting(context):
    notice("state-not-federated", SECRET, SECRET)
    if context.round == 2:
        raise ValueError(SECRET)


@pytest.mark.parametrize(
    ("policy", "noise", "leaves"),
    [
        ({}, 0, False),
        (None, 1, False),
        ({"share_errors": True}, 1, False),
        ({"share_errors": True}, 0, True),
    ],
)
def test_the_text_of_errors_leaves_only_if_it_may_and_never_beside_noise(
    policy, noise, leaves, meet, caplog
):
    coordinator = noised(1.0, {}, {}) if noise else Scripted({}, {})
    policy = {"min_rows": 0} if policy == {} else policy
    with pytest.warns(UserWarning, match=SECRET):
        meet(coordinator, policy, task=task_that(quoting))
    assert [report.status for report in coordinator.reports] == ["done", "failed"]
    assert [SECRET.encode() in upload for upload in coordinator.uploads] == [leaves, leaves]
    assert f"ValueError: {SECRET}" in caplog.text


def test_less_noise_than_was_declared_spends_the_required_budget_at_once(meet):
    coordinator = noised(0.01, {}, {})
    assert meet(coordinator, {"require": [REQUIRED_NOISE]}).reason == "retired"
    assert coordinator.uploads == []


@pytest.mark.parametrize("own", [False, True])
def test_no_count_metric_or_progress_leaves_beside_noise(own, meet):
    # A limit on examples, were it obeyed, would tell the count by which turns fail.
    script = ({}, {"kind": "test"}), {"client_metrics": True, "max_examples": 3}
    coordinator = (
        Scripted(*script[0], **script[1]) if own else noised(50.0, *script[0], **script[1])
    )
    meet(coordinator, {"privacy": OWN_NOISE} if own else {"require": [REQUIRED_NOISE]})
    trained, tested = coordinator.reports
    assert (trained.status, trained.examples, trained.metrics) == ("done", {"train": 1}, {})
    assert (trained.log.points, trained.testable, trained.dynamic) == ([], False, None)
    assert (tested.examples, tested.metrics) == ({}, {})


def test_the_sites_own_noise_is_added_unasked_and_does_not_follow_the_seed(meet, tmp_path):
    policy = {"privacy": LocalDP(noise_multiplier=20.0, delta=1e-5, clip=0.1)}
    first, second = Scripted({}), Scripted({})
    meet(first, policy)
    meet(second, policy, state_dir=tmp_path / "other")
    one, other = (
        each.updates[0]["delta/0.weight"] - each.weights["0.weight"] for each in (first, second)
    )
    assert (one.std(), (one - other).std()) == pytest.approx((2, 2 * 2**0.5), rel=0.4)


@pytest.mark.parametrize("own", [OWN_NOISE, ExampleDP(epsilon=4, delta=1e-5, clip=1.0)], ids=repr)
def test_a_repeated_turn_gets_the_same_bytes_and_further_turns_end_with_the_budget(own, meet):
    with torch.random.fork_rng([]):
        model = mlp([7], 3, hidden=[4])
    site = {"task": LocalSGD(batch_size=8), "model": model}
    first = Scripted({"round": 1}, {"round": 1}, model=model, rounds=2)
    restarted = Scripted({"round": 1}, {}, {}, {}, model=model, rounds=2)
    meet(first, {"privacy": own}, **site)
    part = meet(restarted, {"privacy": own}, **site)
    assert first.uploads == restarted.uploads[:1] * 2
    assert (len(restarted.uploads), len(set(restarted.uploads))) == (2, 2)
    assert (part.reason, len(restarted.objections)) == ("retired", 2)
    assert re.match(r"\w+DP has spent epsilon [23]\.\d+ .* budget of 4", part.summary["privacy"])


def test_bytes_made_under_weaker_noise_are_not_sent_again(meet):
    first, second = Scripted({}), Scripted({})
    meet(first, {"privacy": OWN_NOISE})
    meet(second, {"privacy": structs.replace(OWN_NOISE, clip=0.01)})
    assert len({*first.uploads, *second.uploads}) == 2

"""A policy as a steward writes it, and a real run at sites that have one."""

import tomllib
from pathlib import Path

import anyio
import pytest

from fedcore import FLTask, events
from fedcore.errors import InvalidInput, PolicyRefused, RunFailed
from fedcore.executors import InProcess
from fedcore.privacy import LocalDP, SecureAggregation
from fedcore_adapters.http import SitePolicy, join
from tests.adapters.http.rig import NAMES, TASK, TOKENS, data_of, federation, net, simulate, until

pytestmark = pytest.mark.filterwarnings("ignore::fedcore.FedcoreWarning")

WHOLE = """
min_rows = 20
min_cell = 5
withhold = ["hiv"]
require = ["CentralDP", { name = "SecureAggregation", threshold = 3 }]
max_turns = 500
share_errors = false
privacy = { name = "LocalDP", epsilon = 3, delta = 1e-5, clip = 1.0 }

[config]
batch_size = [32, inf]
lr = { max = 0.5 }
optimizer = { values = ["sgd", "adam"] }
epochs = {}
"""


def written(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "site.toml").write_text(text, encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_policy_that_python_does(encoding, tmp_path):
    assert SitePolicy.from_toml(written(tmp_path, WHOLE, encoding)) == SitePolicy(
        min_rows=20,
        min_cell=5,
        withhold="hiv",
        require=["CentralDP", SecureAggregation(threshold=3)],
        max_turns=500,
        privacy=LocalDP(epsilon=3, delta=1e-5, clip=1.0),
        config={
            "batch_size": (32, None),
            "lr": (None, 0.5),
            "optimizer": {"adam", "sgd"},
            "epochs": None,
        },
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("min_row = 20", "Did you mean 'min_rows'"),
        ('min_rows = "20"', "min_rows must be a whole number"),
        ("max_turns = -1", "max_turns"),
        ('share_errors = "false"', "true or false"),
        ("withhold = [3]", "names of columns"),
        ('withhold = "hiv, age"', "one name"),
        ('require = ["SecureAgregation"]', "Did you mean 'SecureAggregation'"),
        ('require = [{ name = "CentralDP", epsilon = 1, delta = 1e-5 }]', "cannot check"),
        ('require = [{ name = "LocalDP", epsilon = 1 }]', "both epsilon and delta"),
        ('require = ["LocalDP", { name = "LocalDP" }]', "twice"),
        ("[config]\nlr = 0.1", r"config\.lr cannot be 0\.1"),
        ("[config]\nlr = [1, 0]", "min=1 is above max=0"),
        ("[config]\nlr = [0, nan]", r"config\.lr"),
        ("[config]\nlr = { values = [[1]] }", "numbers, texts or bools"),
        ("[config]\nlr = {}\nwithhold = ['hiv', 'age']", "above"),
        ("[config]\nlr = {}\nrequire = { name = 'LocalDP' }", "above"),
        ('privacy = { name = "CentralDP" }', "privacy cannot be 'CentralDP'"),
        ('privacy = { name = "LocalDP", epsilon = 1, delta = 1e-5 }', "'clip' is missing"),
        ("min_rows: 20", "not valid TOML"),
    ],
)
def test_a_slip_in_a_file_is_named_and_never_loosens_the_policy(text, said, tmp_path):
    with pytest.raises(InvalidInput, match=rf"The policy .*site\.toml: .*{said}"):
        SitePolicy.from_toml(written(tmp_path, text))


def test_a_budget_needs_a_place_for_its_ledger():
    policy = SitePolicy(privacy=LocalDP(epsilon=1, delta=1e-5, clip=1))
    site = {"token": TOKENS["east"], "task": TASK, "model": net(), "data": data_of("east")}
    with pytest.raises(InvalidInput, match="state_dir"):
        anyio.run(lambda: join("http://127.0.0.1:1", policy=policy, **site))


def test_a_run_that_fits_every_rule_has_the_simulations_bytes(rig):
    settings = {"privacy": SecureAggregation(threshold=3), "config": {"lr": 0.05}}
    policy = SitePolicy(
        min_rows=16,
        min_cell=9,
        withhold=["hiv"],
        require=[settings["privacy"]],
        config={"lr": (0.05, 0.05)},
        max_turns=3,
    )
    coordinator = rig.coordinator()
    sites = rig.join_all(rig.serve(coordinator), policy=policy, columns=["age"])
    result, expected = rig.start(coordinator, **settings).result(), simulate(**settings)
    assert (result.weights_sha256, result.metrics) == (expected.weights_sha256, expected.metrics)
    assert [site.result().reason for site in sites] == ["completed"] * 3


@pytest.mark.parametrize("masked", [False, True])
def test_one_sites_own_noise_goes_into_a_run_that_has_none(masked, rig, tmp_path):
    own = SitePolicy(privacy=LocalDP(noise_multiplier=1e4, delta=1e-5, clip=0.01), public_rows=24)
    url = rig.serve(coordinator := rig.coordinator())
    rig.join(url, "east", policy=own, state_dir=tmp_path)
    rig.join(url, "north")
    settings = {"rounds": 1, "privacy": SecureAggregation() if masked else None}
    result = rig.start(coordinator, NAMES[:2], **settings).result()
    assert [each.examples for each in result.store.events(events.UpdateAccepted)] == [24, 24]
    assert result.weights["0.weight"].std() == pytest.approx(100 / 2, rel=0.4)


def test_a_site_that_declines_is_not_waited_for_and_its_rule_is_in_the_log(rig):
    coordinator = rig.coordinator(patience=600)
    east, *_ = rig.join_all(rig.serve(coordinator), policy=SitePolicy(min_rows=20))
    result = rig.start(coordinator).result()
    with pytest.raises(PolicyRefused, match="min_rows"):
        east.result()
    assert result.weights_sha256 == simulate(NAMES[1:]).weights_sha256
    assert all("min_rows" in each.error for each in result.store.events(events.ClientFailed))
    assert "went on without client 'east'" in result.warnings[0].message


@pytest.mark.parametrize(("least", "quorum"), [(99, 1), (30, 2)])
def test_a_run_that_too_many_decline_fails_with_their_rules(least, quorum, rig):
    coordinator = rig.coordinator()
    rig.join_all(rig.serve(coordinator), policy=SitePolicy(min_rows=least))
    with pytest.raises(RunFailed, match=r"declined.*'east'.*min_rows"):
        rig.start(coordinator, quorum=quorum).result()


def test_a_trainer_may_refuse_by_a_rule(rig):
    def train(model, data):
        raise PolicyRefused("min_cell", "a count would be below 5.")

    coordinator = rig.coordinator()
    site = rig.join(rig.serve(coordinator), "east", task=FLTask(train), policy=SitePolicy())
    with pytest.raises(RunFailed, match="min_cell: a count would be below 5"):
        rig.start(coordinator, ["east"]).result()
    with pytest.raises(PolicyRefused, match="min_cell: a count would be below 5"):
        site.result()


def test_a_site_retires_and_the_run_goes_on_and_gives_it_the_model(rig):
    coordinator = rig.coordinator()
    east = rig.join(url := rig.serve(coordinator), "east", policy=SitePolicy(max_turns=1))
    rig.join(url, "north")
    result, part = rig.start(coordinator, NAMES[:2]).result(), east.result()
    assert [each.accepted for each in result.store.events(events.RoundCompleted)] == [2, 1, 1]
    assert (result.reason, part.reason) == ("completed", "retired")
    assert all(part.weights[name].equal(tensor) for name, tensor in result.weights.items())


def test_others_are_drawn_in_place_of_a_retired_site_and_a_replay_agrees(rig, tmp_path):
    url = rig.serve(coordinator := rig.coordinator())
    rig.join(url, "east", policy=SitePolicy(max_turns=1))
    rig.join_all(url, NAMES[1:])
    settings = {"rounds": 8, "cohort": 2, "run_dir": tmp_path / "run"}
    result = rig.start(coordinator, **settings).result()
    (lost,) = [
        each.round for each in result.store.events(events.ClientFailed) if each.split == "train"
    ]
    later = [each.retired for each in result.store.events(events.RoundStarted)][lost:]
    assert set(later) == {("east",)}
    accepted = [each.accepted for each in result.store.events(events.RoundCompleted)]
    assert accepted == [2 - (round == lost) for round in range(1, 9)]
    assert "client-retired" in [each.code for each in result.warnings]
    clients = {name: data_of(name) for name in NAMES}
    assert federation(clients, InProcess(), **settings).replay().first_difference is None


@pytest.mark.parametrize(("turns", "quorum"), [((1, 2), 1), ((2, 99), 2)])
def test_a_run_without_end_ends_when_its_quorum_has_retired(turns, quorum, rig):
    url = rig.serve(coordinator := rig.coordinator())
    for name, most in zip(NAMES, turns, strict=False):
        rig.join(url, name, policy=SitePolicy(max_turns=most))
    result = rig.start(coordinator, NAMES[:2], rounds=None, quorum=quorum).result()
    assert (result.rounds, "retired" in result.reason) == (3, True)


def test_a_dry_run_tells_what_would_happen_and_does_not_join(rig):
    url = rig.serve(coordinator := rig.coordinator())
    rig.start(coordinator, ["east"], config={"lr": 0.2})
    policy = SitePolicy(min_cell=10, max_turns=7)
    part = rig.join(url, "east", policy=policy, columns=["age"], dry_run=True).result()
    assert (part.reason, coordinator.connected()) == ("dry run", [])
    assert part.summary == {
        "reads": "16 train rows, 9 test rows (held back), in the columns age",
        "runs": "FLTask on Sequential for 3 rounds, seed 0; the coordinator sets lr=0.2",
        "sends": part.summary["sends"],
        "privacy": "no budget is kept here; 0 of its 7 turns are taken",
    }
    assert "update of 199 values in 9 tensors" in part.summary["sends"]
    assert "test results" not in part.summary["sends"]
    with pytest.raises(PolicyRefused, match="config"):
        rig.join(url, "east", policy=SitePolicy(config={}), dry_run=True).result()
    rig.join(url, "east")
    until(coordinator.connected)  # The dry run's refusal was not sent, and bound no one.


def test_the_policy_in_the_stewards_guide_has_every_rule(tmp_path):
    guide = (Path(__file__).parents[3] / "docs/guides/steward.md").read_text()
    text = guide.partition("```toml\n")[2].partition("```")[0]
    assert SitePolicy.from_toml(written(tmp_path, text)).config["batch_size"].min == 32
    assert tomllib.loads(text).keys() == set(SitePolicy.__struct_fields__)

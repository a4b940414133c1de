"""The budget across stops, crashes and extensions."""

import pytest
import torch
from msgspec import field, structs

from fedcore import events, open_run
from fedcore.errors import RunMismatch
from fedcore.ports.stage import Stage
from fedcore.privacy import AdaptiveClipping, CentralDP, LocalDP
from tests.privacy.federations import KEY, Vector, epsilons, federation, run


def budget(kind=CentralDP, **settings):
    return kind(**{"epsilon": 8, "delta": 1e-6, "clip": 1} | settings)


class Crash(Stage, frozen=True, kw_only=True):
    """Fails the run in one round, once the noised mean exists and before it is committed."""

    round: int | None = None
    seen: list = field(default_factory=list)

    def adapt(self, plan):
        return structs.replace(plan, protection=(*plan.protection, self))

    def settings(self):
        return {}

    def step(self, delta, total, server):
        self.seen.append(delta["w"].clone())
        if server.round == self.round:
            raise OSError("the power is out")
        return delta


def crash(changes, privacy, round, **settings):
    stage = Crash(round=round)
    with pytest.raises(Exception, match="the power is out"):
        run(changes, [privacy, stage], **settings)
    return stage.seen[-1]


@pytest.mark.parametrize("kind", [CentralDP, LocalDP])
def test_calibrated_noise_spends_the_budget_and_an_extension_adds_nothing(kind, tmp_path):
    first = run([0.1] * 3, budget(kind), rounds=5, run_dir=tmp_path)
    assert (first.rounds, first.reason) == (5, "completed")
    assert 7.99 < epsilons(first)[-1] <= 8
    again = run([0.1] * 3, budget(kind), rounds=20, run_dir=tmp_path)
    assert (again.rounds, len(epsilons(again))) == (5, 5)
    assert "privacy budget is spent" in again.reason
    assert torch.equal(again.weights["w"], first.weights["w"])


def test_fixed_noise_runs_until_the_next_round_would_pass_the_budget():
    unlimited = epsilons(run([0.1], budget(epsilon=None, noise_multiplier=2), rounds=20))
    result = run([0.1], budget(noise_multiplier=2), rounds=20)
    assert epsilons(result) == [epsilon for epsilon in unlimited if epsilon <= 8]
    assert 1 < result.rounds == len(epsilons(result)) < 20
    assert result.store.last(events.RunFinished).reason == result.reason


def test_a_budget_too_small_for_one_round_releases_nothing():
    result = run([0.1], budget(noise_multiplier=0.1), rounds=3)
    assert (result.rounds, epsilons(result), result.weights["w"].tolist()) == (0, [], [0, 0])


@pytest.mark.parametrize("kind", [CentralDP, LocalDP])
def test_an_abandoned_round_stays_charged_and_its_noise_is_not_used_again(kind, tmp_path):
    settings = {"rounds": 5, "run_dir": tmp_path}
    lost = crash([0.0], budget(kind), 3, **settings)
    result = run([0.0], [budget(kind), watch := Crash()], **settings)
    assert [charge.round for charge in result.store.events(events.PrivacySpent)] == [1, 2, 3, 3, 4]
    assert epsilons(result) == sorted(set(epsilons(result)))
    assert epsilons(result)[-1] <= 8
    assert result.rounds == 4
    assert not any(torch.equal(lost, mean) for mean in watch.seen)


def test_the_charge_is_on_disk_before_anything_sees_the_noised_sum(tmp_path):
    charged = []

    class Peek(Crash, frozen=True, kw_only=True):
        def adapt(self, plan):
            return structs.replace(plan, protection=(self, *plan.protection))

        def combine(self, total, server):
            with open_run(tmp_path) as reader:
                charged.append(reader.last(events.PrivacySpent).round)
            return total

    run([0.0], [budget(), Peek()], rounds=3, run_dir=tmp_path)
    assert charged == [1, 2, 3]


@pytest.mark.parametrize("round", [2, 4])
def test_with_a_key_a_crash_changes_neither_the_bytes_nor_epsilon(round, tmp_path):
    privacy = budget(key=KEY, adaptive=AdaptiveClipping())
    changes, settings = [0.1, 0.5, 2.0, -1.0], {"rounds": 4, "cohort": 2}
    calm = run(changes, privacy, **settings)
    crash(changes, privacy, round, run_dir=tmp_path, **settings)
    resumed = run(changes, [privacy, Crash()], run_dir=tmp_path, **settings)
    assert torch.equal(resumed.weights["w"], calm.weights["w"])
    assert (resumed.rounds, epsilons(resumed)[-1]) == (4, epsilons(calm)[-1])


def test_with_a_key_a_round_is_not_released_again_with_another_sum(tmp_path):
    crash([0.1, 0.2], budget(key=KEY), 1, rounds=2, run_dir=tmp_path)
    result = run([0.1, None], [budget(key=KEY), watch := Crash()], rounds=2, run_dir=tmp_path)
    assert "same key and another sum" in result.store.events(events.RoundCompleted)[0].skipped
    assert (len(watch.seen), len(set(epsilons(result)))) == (1, 2)


@pytest.mark.parametrize(
    "changed",
    [{"privacy": None}, {"privacy": budget(epsilon=9)}, {"privacy": budget(clip=2)}, {"cohort": 1}],
)
def test_a_run_cannot_be_resumed_under_other_terms(changed, tmp_path):
    run([0.1, 0.2], budget(), run_dir=tmp_path)
    with pytest.raises(RunMismatch):
        run([0.1, 0.2], **{"privacy": budget(), "rounds": 2, "run_dir": tmp_path} | changed)


def test_running_one_federation_twice_draws_new_noise():
    twice = federation([0.0], budget(), model=Vector(8))
    assert not torch.equal(twice.run().weights["w"], twice.run().weights["w"])

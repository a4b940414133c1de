from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fedcore.engine.scheduling import FailureDetector, ResultCollector
from fedcore.ports.jobs import blocks


@given(st.integers(0, 3000))
def test_blocks_cover_the_cohort_evenly_and_in_order(size):
    cut = blocks(range(size))
    assert [client for block in cut for client in block] == list(range(size))
    lengths = {len(block) for block in cut} or {1}
    assert min(lengths) >= max(1, max(lengths) - 1)


class Round(RuleBasedStateMachine):
    """Arrivals in any order, with duplicates, strangers, failures and a deadline."""

    @initialize(
        jobs=st.integers(0, 10),
        window=st.integers(1, 5),
        racing=st.booleans(),
        goal=st.none() | st.integers(1, 6),
    )
    def begin(self, jobs, window, racing, goal):
        self.jobs, self.window, self.racing = jobs, window, racing
        self.goal = goal if racing else None
        self.machine = ResultCollector(jobs, window, racing=racing, goal=self.goal)
        self.started, self.in_time, self.taken = [], [], []
        self.accepted, self.expired = 0, False

    @rule()
    def start(self):
        due = self.machine.start()
        assert not (due and (self.expired or self.machine.closed))
        self.started += due

    @rule(job=st.integers(-2, 12))
    def arrive(self, job):
        self.machine.arrive(job)
        if job in self.started and job not in self.in_time and not self.expired:
            self.in_time.append(job)

    @rule(failed=st.booleans())
    def take(self, failed):
        if (job := self.machine.take()) is not None:
            self.taken.append(job)
            self.accepted += not failed
            self.machine.accept(not failed)

    @precondition(lambda self: self.racing)
    @rule()
    def time_out(self):
        self.machine.expire()
        self.expired = True

    @invariant()
    def each_job_counts_at_most_once_and_in_its_order(self):
        assert self.started == list(range(len(self.started)))
        assert set(self.taken) <= set(self.in_time)
        order = self.in_time if self.racing else self.started
        assert self.taken == order[: len(self.taken)]
        assert sorted(self.taken + self.machine.left_out) == list(range(self.jobs))

    @invariant()
    def the_window_and_the_goal_hold(self):
        assert len(self.started) - len(self.taken) <= self.window
        assert self.goal is None or self.accepted <= self.goal

    @invariant()
    def it_closes_exactly_when_it_should(self):
        drained = self.expired and self.taken == self.in_time
        met = self.accepted == self.goal
        assert self.machine.closed == (len(self.taken) == self.jobs or met or drained)

    def teardown(self):
        """From wherever it is, the round closes once its jobs finish."""
        if hasattr(self, "machine"):
            for _ in range(self.jobs):
                self.start()
                for job in self.started:
                    self.arrive(job)
                self.take(failed=False)
            assert self.machine.closed


TestRound = Round.TestCase
TestRound.settings = settings(max_examples=150, stateful_step_count=40)


def test_a_trainer_that_has_worked_is_blamed_only_when_several_clients_fail_in_a_row():
    watch = FailureDetector(100, proven=False)
    assert not watch.is_broken(2, ["a"], last_round=False)
    for cohort in (["a", "b"], ["a", "b"], [], ["c", "d"]):
        assert not watch.is_broken(len(cohort), cohort, last_round=False)
    assert watch.is_broken(1, ["e"], last_round=False)


def test_a_trainer_that_never_worked_is_blamed_at_once():
    assert FailureDetector(100, proven=False).is_broken(2, ["a", "b"], last_round=False)
    assert FailureDetector(100, proven=False).is_broken(1, ["a"], last_round=True)
    assert FailureDetector(1, proven=True).is_broken(1, ["a"], last_round=False)

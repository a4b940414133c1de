"""Whatever a trainer changes is federated or reported. tests/differential has many more models."""

import enum
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedcore import errors, executors, open_run, strategies
from fedcore.harness import export
from tests import small

Point = namedtuple("Point", "x y")


def frozen_front():
    model = small.net()
    model[0].requires_grad_(False)
    return model


def thaw(model, context):
    model.requires_grad_(True)


def test_a_thawed_layer_is_reported_with_the_setting_that_federates_it():
    dropped = small.federation(small.doing(thaw), model=frozen_front()).run()
    (warning,) = dropped.warnings
    assert warning.code == "frozen-changed"
    assert "also_federate=['0']" in warning.message
    assert torch.equal(dropped.model[0].weight, small.net()[0].weight)

    kept = small.federation(small.doing(thaw), model=frozen_front(), also_federate=["0"]).run()
    assert kept.warnings == ()
    assert small.same(kept.weights, small.federation().run().weights)


def test_a_pattern_that_names_nothing_is_refused():
    with pytest.raises(errors.InvalidInput, match=r"also_federate.*'backbone'"):
        small.federation(also_federate=["backbone"])


def test_a_run_goes_on_with_more_tensors_federated(tmp_path):
    settings = {"trainer": small.doing(thaw), "model": frozen_front(), "run_dir": tmp_path}
    small.federation(**settings, rounds=1).run()
    result = small.federation(**settings, also_federate=["0"]).run()
    assert not torch.equal(result.weights["0.weight"], small.net()[0].weight)


class Stateful(nn.Module):
    """It has every kind of state that is no plain parameter."""

    def __init__(self):
        super().__init__()
        self.net = small.net()
        self.again = self.net[0]
        self.seen = {"rows": 0, "scale": 1.0}
        self.register_buffer("lowest", torch.tensor(torch.inf))
        self.register_buffer("sized", torch.empty(0))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        if self.training:
            self.seen = {"rows": self.seen["rows"] + len(x), "scale": self.seen["scale"] * 0.99}
            self.lowest = self.lowest.min(x.min())
            self.sized = x.mean(0)
        return self.net(x) * self.seen["scale"]

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_the_whole_state_lasts_through_a_restart_and_loads_strictly(tmp_path):
    unbroken = small.federation(model=Stateful(), strict=True).run()
    small.federation(model=Stateful(), rounds=1, run_dir=tmp_path).run()
    resumed = small.federation(model=Stateful(), run_dir=tmp_path, executor=executors.Processes(1))
    result = resumed.run()
    assert result.weights_sha256 == unbroken.weights_sha256
    with open_run(tmp_path) as store:
        sources = [result.weights, store.load(3), store.latest()[1], result.model.state_dict()]
    for weights in sources:
        (model := Stateful()).sized = torch.empty(4)
        model.load_state_dict(weights)
        assert model.seen["rows"] == 3 * 20  # The most of any client, in each round.
        assert model.lowest.isfinite()
        assert torch.equal(model.sized, unbroken.model.sized)
        assert torch.equal(model.again.weight, unbroken.model.net[0].weight)


def test_an_export_of_a_tied_model_loads_strictly(tmp_path):
    def build():
        layer = nn.Linear(4, 4)
        return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(4, 2))

    result = small.federation(model=build(), run_dir=tmp_path).run()
    exported = export(tmp_path)
    (model := build()).load_state_dict(load_file(exported.path))
    assert exported.complete
    assert small.same(model.state_dict(), result.model.state_dict())


def test_state_that_a_robust_rule_cannot_check_stays_behind_with_a_warning():
    result = small.federation(model=Stateful(), strategy=strategies.Median()).run()
    assert small.codes(result) == ["state-not-federated"]
    assert result.model.seen["rows"] == 0


def test_one_client_cannot_reshape_a_buffer_of_the_others():
    def resize(model, context):
        model.table = torch.ones(5 if context.client == "c0" else 2)

    (model := small.net()).register_buffer("table", torch.zeros(2))
    result = small.federation(small.doing(resize), model=model).run()
    assert small.codes(result) == ["state-not-federated"]
    assert result.model.table.shape == (2,)


def test_a_client_finds_no_attribute_of_the_last_one():
    def build():
        model = small.net()
        model.history, model[0].options = deque([1]), {"nested": {"seen": set()}}
        model.array = np.zeros(2)
        return model

    def look_and_litter(model, context):
        assert (model.history, model[0].options) == (deque([1]), {"nested": {"seen": set()}})
        assert not model.array.any()
        assert not hasattr(model[2], "added")
        model.history.append(2)
        model[0].options["nested"]["seen"].add(context.client)
        model.array += 1
        model[2].added = 1.5

    result = small.federation(small.doing(look_and_litter), model=build()).run()
    assert small.codes(result) == ["attribute-changed"]
    assert result.weights_sha256 == small.federation().run().weights_sha256


KEPT = [
    Counter(a=2),
    OrderedDict(b=1, a=2),
    defaultdict(list, a=[1]),
    deque([1, 2], maxlen=3),
    frozenset({1}),
    Point(1, torch.Size([2, 3])),
    np.float32(0.5),
    nn.Parameter(torch.ones(())),
    torch.ones((), requires_grad=True),
]


def test_a_client_state_comes_back_with_the_types_that_went_in(tmp_path):
    found = []

    def keep(model, context):
        found.append(context.state.get("kept"))
        context.state["kept"] = KEPT

    for rounds in (1, 2):
        trainer, one = small.doing(keep), small.clients(1)
        small.federation(trainer, clients=one, rounds=rounds, run_dir=tmp_path).run()
    assert found[0] is None
    assert repr(found[1]) == repr(KEPT)
    assert list(map(type, found[1])) == list(map(type, KEPT))


@pytest.mark.parametrize(
    "value",
    [defaultdict(lambda: 1), enum.IntEnum("Level", "low").low, threading.Lock(), nn.Linear(1, 1)],
    ids=lambda value: type(value).__name__,
)
def test_a_state_that_would_come_back_as_something_else_is_refused_at_once(value):
    trainer = small.doing(lambda model, context: context.state.update(odd=[value]))
    with pytest.raises(errors.AllClientsFailed, match=r"\['odd'\]\[0\]"):
        small.federation(trainer, rounds=1).run()

import pytest
import torch
from msgspec import structs

from fedcore.codec import decode, encode
from fedcore.compression import Half, Quantize, TopK
from fedcore.context import Context
from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.ports.stage import ClientContext, Update
from fedcore.weights import Layout, TensorSpec, size_of
from tests.codec.samples import assert_same, weights

CHAINS = [
    [Half()],
    [Half("float16")],
    [Quantize(8)],
    [Quantize(4, block=7)],
    [TopK(0.2)],
    [TopK(0.2), Quantize(4)],
    [TopK(0.2), Half()],
]
every_chain = pytest.mark.parametrize("stages", CHAINS, ids=str)


class Link:
    """One client's stages and their state, with the codec between the two halves."""

    def __init__(self, stages, like, client="a"):
        self.stages, self.client, self.round = stages, client, 0
        self.states = [{} for _ in stages]
        roles = {name: "buffer" if name.startswith("running") else "parameter" for name in like}
        self.layout = Layout({name: TensorSpec.of(like[name], roles[name]) for name in like})

    def _visits(self):
        context = Context(
            client=self.client, round=self.round, rounds=9, seed=0, device=torch.device("cpu")
        )
        known = {"round": self.round, "seed": 0, "layout": self.layout, "staleness": 0}
        unused = {"weights": {}, "announced": {}, "model": None, "tensors": {}, "note": b""}
        return [
            (stage, ClientContext(**known, **unused, context=context, state=state))
            for stage, state in zip(self.stages, self.states, strict=True)
        ]

    def send(self, delta):
        self.round += 1
        update = Update(client=self.client, examples=1, weight=1, delta=delta)
        for stage, visit in self._visits():
            update = stage.send(update, visit)
        return structs.replace(update, delta=decode(encode(update.delta)))

    def receive(self, update):
        for stage, visit in reversed(self._visits()):
            update = stage.receive(update, visit)
        return update.delta

    def carry(self, delta):
        return self.receive(self.send(delta))


def once(stages, vector, client="a"):
    return Link(stages, {"w": vector}, client).carry({"w": vector})["w"]


@every_chain
def test_odd_tensors_keep_their_form_and_buffers_their_bits(stages):
    delta = {
        "odd": weights(3, 43).T,
        "running_var": weights(5),
        "scalar": torch.tensor(0.5),
        "empty": torch.empty(0, 2),
        "zeros": torch.zeros(9),
        "double": weights(4, dtype=torch.float64) * 50,
        "complex": torch.complex(weights(3), weights(3, seed=1)) * 50,
    }
    found = Link(stages, delta).carry(delta)
    assert [(n, t.shape, t.dtype) for n, t in found.items()] == [
        (n, t.shape, t.dtype) for n, t in delta.items()
    ]
    assert torch.equal(found["running_var"], delta["running_var"])
    for name in ("scalar", "zeros", "double", "complex"):
        torch.testing.assert_close(found[name], delta[name], atol=0.4, rtol=0)


@pytest.mark.parametrize(
    ("stages", "share"),
    [([Half()], 0.5), ([Quantize(8)], 0.254), ([Quantize(4)], 0.129), ([TopK(0.01)], 0.02)],
)
def test_sizes_before_the_codec(stages, share):
    delta = {"w": weights(12_800)}
    sent = Link(stages, delta).send(delta).delta
    assert size_of(sent.values()) / delta["w"].nbytes == pytest.approx(share, abs=0.001)


def test_half_rounds_to_nearest_and_saturates():
    vector = weights(100)
    assert torch.equal(once([Half()], vector), vector.bfloat16().float())
    assert once([Half("float16")], torch.tensor([1e6, -1e6])).tolist() == [65504, -65504]


@pytest.mark.parametrize(("bits", "top"), [(8, 127), (4, 7)])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e15])
def test_the_error_is_under_one_level_of_its_own_block(bits, top, scale):
    blocks = weights(6, 32) * scale * torch.logspace(-3, 2, 6).unsqueeze(1)
    error = (once([Quantize(bits, block=32)], blocks) - blocks).abs()
    assert (error <= 1.01 * blocks.abs().amax(1, keepdim=True) / top).all()


@pytest.mark.parametrize(("bits", "top"), [(8, 127), (4, 7)])
def test_rounding_has_no_bias(bits, top):
    block = torch.tensor([1.003, -1.003, 0.3, -0.02, 0.0])
    mean = once([Quantize(bits, block=5)], block.repeat(40_000, 1)).double().mean(0)
    five_standard_errors = 5 * 0.5 / top / 200
    torch.testing.assert_close(mean, block.double(), atol=five_standard_errors, rtol=0)


def test_rounding_follows_the_client_and_round_and_not_the_global_generator():
    stages, vector, before = (
        [Quantize(4, error_feedback=False)],
        weights(500),
        torch.get_rng_state(),
    )
    link = Link(stages, {"w": vector})
    first, second = (link.carry({"w": vector})["w"] for _ in range(2))
    assert torch.equal(first, once(stages, vector))
    assert not torch.equal(first, second) and not torch.equal(first, once(stages, vector, "b"))
    assert torch.equal(before, torch.get_rng_state())


def test_top_k_picks_across_tensors_and_catches_up():
    delta = {"a": torch.tensor([-5.0, 1.0, 3.0]), "b": torch.tensor([2.0, 0.0, 4.0])}
    link = Link([TopK(1 / 3)], delta)
    assert [t.tolist() for t in link.carry(delta).values()] == [[-5, 0, 0], [0, 0, 4]]
    assert [t.tolist() for t in link.carry(delta).values()] == [[-5, 0, 6], [0, 0, 0]]


@pytest.mark.parametrize("stage", [Half(), Quantize(4), TopK(0.1)], ids=str)
def test_what_arrived_plus_what_is_owed_is_what_was_trained(stage):
    deltas = [weights(300, seed=seed) for seed in range(8)]
    link = Link([stage], {"w": deltas[0]})
    arrived = sum(link.carry({"w": delta})["w"] for delta in deltas)
    owed = link.states[0]["errors"]["w"]
    assert owed.abs().max() > 1e-5
    torch.testing.assert_close(arrived + owed, sum(deltas), atol=1e-7, rtol=0)


def test_without_error_feedback_there_is_no_state():
    link = Link([TopK(0.1, error_feedback=False), Quantize()], {"w": weights(50)})
    assert_same(link.carry({"w": torch.zeros(50)}), {"w": torch.zeros(50)})
    assert link.states == [{}, {}]


@pytest.mark.parametrize(
    ("stage", "name", "change", "message"),
    [
        (TopK(0.1), "TopK:gaps", torch.zeros_like, "repeat"),
        (TopK(0.1), "TopK:gaps", torch.neg, "outside"),
        (TopK(0.1), "TopK:gaps", lambda t: t + 20, "outside"),
        (TopK(0.1), "TopK:gaps", torch.Tensor.float, "not int32"),
        (TopK(0.1), "TopK:values", lambda t: t[1:], r"not float32\[10\]"),
        (TopK(0.1), "TopK:values", None, "missing"),
        (TopK(0.1), "w", lambda _: torch.zeros(100), "both"),
        (Quantize(4), "codes:w", lambda t: t | 15, "valid 4-bit"),
        (Quantize(8), "codes:w", lambda t: t | 255, "valid 8-bit"),
        (Quantize(8), "scales:w", torch.neg, "negative"),
        (Quantize(8), "scales:w", lambda t: t / 0, "non-finite"),
        (Quantize(8), "Quantize:w", lambda t: torch.empty(0, 2**50), "not uint8"),
        (Quantize(8), "Quantize:w", lambda t: torch.ones(()), "describe"),
        (Half(), "half:w", torch.Tensor.half, "not bfloat16"),
    ],
)
def test_a_faulty_site_is_rejected(stage, name, change, message):
    link = Link([stage], {"w": weights(100)})
    update = link.send({"w": weights(100)})
    tensor = update.delta.pop(name, None)
    if change:
        update.delta[name] = change(tensor)
    with pytest.raises(InvalidUpdate, match=message):
        link.receive(update)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TopK(0), "fraction"),
        (lambda: TopK(1.5), "fraction"),
        (lambda: Quantize(16), "Half"),
        (lambda: Quantize(block=0), "block"),
        (lambda: Half("fp8"), "bfloat16"),
        (lambda: Half(error_feedback="no"), "error_feedback"),
        (lambda: once([Quantize(), TopK()], weights(9)), "first"),
    ],
)
def test_bad_settings_are_explained(build, message):
    with pytest.raises(InvalidInput, match=message):
        build()

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedcore import codec, errors
from fedcore.codec import states

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
trees = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner),
    max_leaves=10,
)


@given(trees)
def test_plain_values_come_back_with_their_types(tree):
    assert repr(states.unpack(states.pack(tree))) == repr(tree)


def test_tensors_and_arrays_come_back_separate():
    tensor = torch.arange(3.0).bfloat16()
    back = states.unpack(states.pack({0: (tensor, tensor), "a": np.eye(2), "s": np.int16(3)}))
    back[0][0].zero_()
    torch.testing.assert_close(back[0][1], tensor)
    assert (back["a"].tolist(), repr(back["s"])) == ([[1, 0], [0, 1]], "np.int16(3)")


def test_what_is_not_a_state_is_refused():
    with pytest.raises(errors.InvalidInput, match=r"state\['a'\]\[1\] is a object"):
        states.pack({"a": [1, object()]})
    with pytest.raises(errors.CodecError, match="not a saved state"):
        states.unpack(codec.encode({"weight": torch.ones(1)}))

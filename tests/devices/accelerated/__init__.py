"""Tests that need an accelerator: the fake one where it is loaded, and otherwise CUDA."""

import pytest
import torch

from fedcore import events

KIND = "fake" if hasattr(torch, "fake") else "cuda"
CARDS = torch.get_device_module(KIND).device_count()
DEVICE = f"{KIND}:{CARDS - 1}"
"""The last card, since code that forgets to choose one gets the first."""

needs_two_cards = pytest.mark.skipif(CARDS < 2, reason="there is only one card")


def finished(federation):
    """Its result, once it is seen that no client had trouble."""
    result = federation.run()
    trouble = result.store.events(events.ClientFailed, events.UpdateRejected)
    assert not trouble, trouble[0]
    return result

"""What the project aims at on a GPU."""

from typing import NamedTuple


class Goal(NamedTuple):
    what: str
    least: float

    def report(self, ratio: float) -> None:
        verdict = "met" if ratio >= self.least else "missed"
        print(f"  {self.what}: {ratio:.2f} times as fast. The goal of {self.least:g} is {verdict}.")


TO_HOST = Goal("The codec's copy against a pinned copy", 0.9)
CHECKPOINT = Goal("A compressed checkpoint against torch.save", 1.0)
FAST = Goal("fast=True against the plain loop", 20.0)

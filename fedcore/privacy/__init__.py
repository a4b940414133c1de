"""Differential privacy with an enforced budget, and secure aggregation.

Pass a mechanism as `Federation(privacy=...)`, or a list of one kind of differential privacy and
`SecureAggregation`, in either order. They need the `privacy` extra.

```python
from fedcore.privacy import CentralDP, SecureAggregation

privacy = [CentralDP(epsilon=2, delta=1e-6, clip=0.4), SecureAggregation(dropout=0.1)]
```

`ExampleDP`, `CentralDP` and `LocalDP` share these rules:

- Give `epsilon`, `noise_multiplier` or both. A run keeps the noise of its first round, so extending
  it adds rounds only while budget is left.
- Every release is charged durably before it is made, and logged as `PrivacySpent` and as the
  "train" metric `epsilon`. The run stops before it would pass its budget.
- A resume with another budget, clip or sampling rate, or without privacy, is refused. A fork
  inherits what was spent.
- A strategy that sends extras (`Scaffold`, `FedNova`, `QFedAvg`) raises `UnsoundMix`, because they
  would be neither clipped nor noised. So does a second of the three, because a run has one budget.
  Server optimizers, FedProx, personal layers and compression are sound.
"""

from fedcore.privacy.central import CentralDP, SimulatedCohort
from fedcore.privacy.clipping import AdaptiveClipping
from fedcore.privacy.example.mechanism import ExampleDP
from fedcore.privacy.local import LocalDP
from fedcore.privacy.secure.mechanism import SecureAggregation

__all__ = [
    "AdaptiveClipping",
    "CentralDP",
    "ExampleDP",
    "LocalDP",
    "SecureAggregation",
    "SimulatedCohort",
]

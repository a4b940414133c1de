"""What `load` returns."""

from collections.abc import Mapping

import msgspec
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.targets import LabelColumns


class FederatedData(msgspec.Struct, frozen=True, kw_only=True):
    """Clients, a test set and the preprocessing that made them, as `load` returns them.

    Pass `clients=data.clients` and `test_data=data.test` to a `Federation`.

    Every set is a `TensorDataset(x, y)`. `x` is float32, or int64 for token numbers. `y` holds
    int64 class numbers. For regression it holds float32 z-scores of the shape (rows, 1), so the
    loss is in units of the label's variance. With several label columns it has a float32 column for
    each: 0 or 1, or a z-score.
    """

    clients: Mapping[str, ClientData]
    """Each client's training rows, by its name."""
    test: TensorDataset | None
    """The central test set, or None if no rows are held out."""
    client_tests: Mapping[str, TensorDataset]
    """The rows of `test` by the client they came from, where files or a column name clients."""
    preprocessing: Preprocessing
    """Turns new rows into inputs, and the model's outputs into labels."""
    examples: int
    """The number of rows used, for training and testing together."""
    label_counts: Mapping[str, tuple[int, ...]]
    """Each client's training rows by class, or for regression by tenth of the label's values."""
    notes: tuple[str, ...]
    """Sentences on what was inferred or left out. `load` prints nothing, so show them."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example, such as (1, 28, 28) or (13,)."""
        return self.preprocessing.input_shape

    @property
    def outputs(self) -> int:
        """The width of the model's last layer."""
        return self.preprocessing.outputs

    @property
    def classification(self) -> bool:
        """True if the label has classes, and False for regression."""
        return bool(self.labels)

    @property
    def multilabel(self) -> bool:
        """Whether there are several label columns, each with an output that says yes or no."""
        return self.classification and isinstance(self.preprocessing.target, LabelColumns)

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class, or of each of several label columns; empty for regression."""
        return self.preprocessing.labels

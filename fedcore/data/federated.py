"""What `load` returns."""

from collections.abc import Mapping

import msgspec
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.targets import LabelColumns


class FederatedData(msgspec.Struct, frozen=True, kw_only=True):
    """A data set that is ready for a `Federation`.

    Every set is a `TensorDataset(x, y)`. `x` is float32. `y` holds int64 class numbers, or for
    regression float32 z-scores in one column. With several label columns it has a float32 column
    for each: 0 or 1, or a z-score.
    """

    clients: Mapping[str, ClientData]
    test: TensorDataset | None
    """The central test set; None if no rows are held out."""
    client_tests: Mapping[str, TensorDataset]
    """The rows of `test` by the client they came from, where files or a column name clients."""
    preprocessing: Preprocessing
    examples: int
    """Rows read and used, for training and testing together."""
    label_counts: Mapping[str, tuple[int, ...]]
    """Each client's training rows by class, or for regression by tenth of the label's values."""
    notes: tuple[str, ...]
    """What was inferred or left out, in sentences for the user."""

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
        return bool(self.labels)

    @property
    def multilabel(self) -> bool:
        """Whether each output says yes or no to a label column of its own."""
        return self.classification and isinstance(self.preprocessing.target, LabelColumns)

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class, or of each of several label columns; empty for regression."""
        return self.preprocessing.labels

"""The results that trainers and testers may return."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct


class TrainResult(Struct, frozen=True):
    """What a trainer reports about one turn. The weights are read from the model itself.

    A metric is any one number, a one-element tensor too. A nested dict gives names like
    `outer/inner`. Text, vectors and all metrics beyond the first 1,000 are dropped with a warning.
    """

    loss: Any = None
    """The metric "loss", of which lower is better."""
    metrics: Mapping[str, Any] = {}
    """Further metrics, by name."""
    examples: int | None = None
    """The weight of the update and of its metrics. The default is the rows of one pass over the
    data:

    | Data | Rows |
    | --- | --- |
    | A data set, or a list of examples | Its length |
    | Columns in a tuple or a dict, as in `(X, y)` or `(texts, labels)` | The rows of one |
    | A `DataLoader` | Those that its sampler draws, less those that `drop_last` drops |
    | Ready batches | The sum of their targets' lengths |
    | A stream, or your own iterable | Those that the function reads in one pass |

    Unless the function asks for a loader, an item counts as a batch if its arrays are equally long
    and one has two or more axes. Give the count yourself if the data has no rows, as a path has
    none, or if a `collate_fn` leaves rows out. From its batches, dropping rows cannot be told from
    packing several into one, so the rows that were drawn count. For `LocalSGD`, take such rows out
    of the data set.
    """


class TestResult(Struct, frozen=True):
    """What a tester reports about one split. Its fields are read as those of
    [`TrainResult`][fedcore.TrainResult] are.
    """

    __test__: ClassVar[bool] = False  # Its name would otherwise make pytest collect it.

    loss: Any = None
    metrics: Mapping[str, Any] = {}
    examples: int | None = None
    """The weight of these metrics among the clients'. The default is the rows of the split."""

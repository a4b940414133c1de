"""A fitted ensemble: predicting with it, and XGBoost's JSON format."""

import re
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray
from scipy import special

from fedcore.analytics.arrays import Floats
from fedcore.analytics.site_table import SiteTable
from fedcore.data.tables.options import TableOptions
from fedcore.data.typed import read_columns
from fedcore.errors import FedcoreWarning, InvalidInput
from fedcore.formats import decode_versioned

FORMAT = 1
_ATTRIBUTE = "fedcore"
_NO_PARENT = 2**31 - 1
_LARGEST = float(np.finfo(np.float32).max)


class TreeInput(Struct, frozen=True, omit_defaults=True):
    """A number is one feature, and each category is a feature of 0 or 1."""

    column: str
    categories: dict[str, str] | None = None

    @property
    def names(self) -> list[str]:
        labels = None if self.categories is None else self.categories.values()
        return [self.column] if labels is None else [f"{self.column}={each}" for each in labels]

    def features(self, table: SiteTable) -> list[NDArray[np.float32]]:
        """In float32, in which XGBoost compares them too."""
        if self.categories is None:
            return [table.numbers(self.column).clip(-_LARGEST / 2, _LARGEST / 2).astype(np.float32)]
        codes = table.codes(self.column, list(self.categories))
        places = range(len(self.categories))
        return [np.where(codes < 0, np.nan, codes == place).astype(np.float32) for place in places]


class TreeLabel(Struct, frozen=True):
    column: str
    classes: list[str]
    """Empty for regression."""
    numbers: dict[str, int]
    """The class of each value's key."""

    @property
    def outputs(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    def read(self, table: SiteTable) -> Floats:
        """NaN where it is missing, and -1 for a value of no class."""
        if not self.classes:
            return table.numbers(self.column)
        values = np.array([*self.numbers.values(), -1, np.nan])
        return values[table.codes(self.column, list(self.numbers))]

    def predictions(self, margins: Floats) -> Floats:
        """Both have a row for each output."""
        if not self.classes:
            return margins
        found: Floats = special.expit(margins) if self.outputs == 1 else special.softmax(margins, 0)
        return found


class Tree(Struct, frozen=True):
    """As XGBoost stores it. A leaf has -1 for children, and its value for a condition."""

    left_children: list[int]
    right_children: list[int]
    split_indices: list[int]
    split_conditions: list[float]
    default_left: list[int]
    loss_changes: list[float]

    def __post_init__(self) -> None:
        size, children = len(self.left_children), (self.left_children, self.right_children)
        alike = size and all(len(each) == size for each in structs.astuple(self))
        if not alike or not all(
            max(pair) == -1 or place < min(pair) <= max(pair) < size
            for place, pair in enumerate(zip(*children, strict=True))
        ):
            raise InvalidInput("A tree's nodes do not fit together.")

    def values(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        left, right, index, _, missing_left, _ = map(np.array, structs.astuple(self))
        conditions = np.array(self.split_conditions, np.float32)
        node, rows = np.zeros(features.shape[1], int), np.arange(features.shape[1])
        while len(rows := rows[left[node[rows]] >= 0]):
            value = features[index[at := node[rows]], rows]
            goes_left = np.where(np.isnan(value), missing_left[at], value < conditions[at])
            node[rows] = np.where(goes_left, left[at], right[at])
        return conditions[node]


class TreeEnsemble(Struct, frozen=True, kw_only=True):
    """Fitted trees with the columns and categories that they read, as `TreesFit.model` has them."""

    format: int = FORMAT
    inputs: list[TreeInput]
    label: TreeLabel
    start: float
    """The margin before the first tree."""
    trees: list[Tree] = []
    """With more than two classes, each round of boosting has one for each class."""

    @property
    def feature_names(self) -> list[str]:
        """The features' names, with `_` for each `[`, `]` and `<`, which XGBoost forbids."""
        return [re.sub(r"[\[\]<]", "_", name) for each in self.inputs for name in each.names]

    @property
    def columns(self) -> tuple[list[str], list[str]]:
        """The columns that the trees read, and those of them that hold categories."""
        coded = [each.column for each in self.inputs if each.categories is not None]
        return [each.column for each in self.inputs], coded

    def features(self, source: Any, *, table: TableOptions | None = None) -> NDArray[np.float32]:
        """The matrix that XGBoost needs for the rows of a file or a DataFrame."""
        return self._features(self._read(source, table)).T

    def predict(self, source: Any, *, table: TableOptions | None = None) -> Floats:
        """Predict for each row of a file or a DataFrame.

        It gives the number in a regression, the probability of the second of two classes, or a
        probability for each of more.
        """
        found = self.predictions(self._read(source, table))
        return found[0] if len(found) == 1 else found.T

    def predictions(self, table: SiteTable) -> Floats:
        """Predict within a query. The array has a row for each output."""
        features = self._features(table)
        margins = np.full((self.label.outputs, table.rows), self.start)
        for place, tree in enumerate(self.trees):
            margins[place % len(margins)] += tree.values(features)
        return self.label.predictions(margins)

    def save(self, path: str | PathLike[str]) -> None:
        """Save the trees as JSON that `xgboost.Booster(model_file=path)` loads.

        The file holds no sums of Hessians, since they would count each leaf's rows, so XGBoost
        cannot compute SHAP values from it. Its thresholds are values that occur in the data.
        """
        if (path := Path(path).expanduser()).suffix != ".json":
            raise InvalidInput(f"XGBoost tells the format by the name: end {path.name} in .json.")
        path.write_bytes(msgspec.json.encode(self._for_xgboost()))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "TreeEnsemble":
        """Read a file that `save` wrote."""
        try:
            learner = msgspec.json.decode(Path(path).expanduser().read_bytes())["learner"]
            own = decode_versioned(learner["attributes"][_ATTRIBUTE], cls, path, FORMAT)
            trees = msgspec.convert(learner["gradient_booster"]["model"]["trees"], list[Tree])
        except OSError as error:
            raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
        except (LookupError, TypeError, msgspec.MsgspecError):
            raise InvalidInput(f"{path} is not a model that BoostedTrees saved.") from None
        if any(max(each.split_indices) >= len(own.feature_names) for each in trees):
            raise InvalidInput(f"{path} is damaged: a tree uses a feature that the model lacks.")
        return structs.replace(own, trees=trees)

    def _read(self, source: Any, options: TableOptions | None) -> SiteTable:
        names, coded = self.columns
        table = SiteTable(read_columns(source, names, categorical=coded, table=options))
        for each in self.inputs:
            keys = list(each.categories or ())
            if keys and (unknown := int((table.codes(each.column, keys) == len(keys)).sum())):
                message = (
                    f"{each.column!r} has a category that the trees do not know, in {unknown:,} of "
                    f"{table.rows:,} rows. It counts as none of the known ones."
                )
                warnings.warn(FedcoreWarning(message, "unknown-category"), stacklevel=3)
        return table

    def _features(self, table: SiteTable) -> NDArray[np.float32]:
        return np.array([feature for each in self.inputs for feature in each.features(table)])

    def _for_xgboost(self) -> dict[str, Any]:
        outputs, names = self.label.outputs, self.feature_names
        objective: dict[str, Any] = {"reg_loss_param": {"scale_pos_weight": "1"}}
        if outputs > 1:
            classes = {"num_class": str(outputs)}
            objective, base = {"name": "multi:softprob", "softmax_multiclass_param": classes}, 0.0
        elif self.label.classes:
            objective["name"], base = "binary:logistic", float(special.expit(self.start))
        else:
            objective["name"], base = "reg:squarederror", self.start
        model = {
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(self.trees))},
            "iteration_indptr": list(range(0, len(self.trees) + 1, outputs)),
            "tree_info": [place % outputs for place in range(len(self.trees))],
            "trees": [_xgboost_tree(n, tree, len(names)) for n, tree in enumerate(self.trees)],
        }
        own = msgspec.json.encode(structs.replace(self, trees=[])).decode()
        learner = {
            "attributes": {_ATTRIBUTE: own},
            "feature_names": names,
            "feature_types": [],
            "gradient_booster": {"name": "gbtree", "model": model},
            "learner_model_param": {
                "base_score": f"{base:.9E}",
                "boost_from_average": "0",
                "num_class": str(outputs if outputs > 1 else 0),
                "num_feature": str(len(names)),
                "num_target": "1",
            },
            "objective": objective,
        }
        return {"learner": learner, "version": [2, 0, 0]}


def _xgboost_tree(number: int, tree: Tree, features: int) -> dict[str, Any]:
    size = len(tree.left_children)
    parents = [_NO_PARENT] * size
    for place, (left, right) in enumerate(
        zip(tree.left_children, tree.right_children, strict=True)
    ):
        if left >= 0:
            parents[left] = parents[right] = place
    shape = {"num_deleted": 0, "num_feature": features, "num_nodes": size, "size_leaf_vector": 1}
    return {
        **structs.asdict(tree),
        **{f"categories{part}": [] for part in ("", "_nodes", "_segments", "_sizes")},
        "id": number,
        "parents": parents,
        "split_type": [0] * size,
        "base_weights": [0.0] * size,
        "sum_hessian": [0.0] * size,  # They would count the rows of each leaf.
        "tree_param": {key: str(value) for key, value in shape.items()},
    }

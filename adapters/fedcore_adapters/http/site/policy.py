"""A site's policy: what its steward allows, whatever the coordinator asks."""

import math
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Set
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, structs

from fedcore import privacy
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.settings import did_you_mean, make_plain, number, whole_number

S = TypeVar("S", bound=Struct)

LOCAL_MECHANISMS = ("LocalDP", "ExampleDP")
_CHECKABLE = {
    "SecureAggregation": ("threshold",),
    "LocalDP": ("epsilon", "delta"),
    "ExampleDP": ("epsilon", "delta"),
    "CentralDP": (),
}
"""The settings of each mechanism that a site can hold a coordinator to."""


class Requirement(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A mechanism that a run must have, and its weakest settings."""

    name: str
    epsilon: float | None = None
    delta: float | None = None
    threshold: int | None = None

    def __post_init__(self) -> None:
        for key in self.__struct_fields__[1:]:
            if getattr(self, key) is not None and key not in _CHECKABLE[self.name]:
                can = " and ".join(_CHECKABLE[self.name]) or "only that its update is clipped"
                raise InvalidInput(f"A site cannot check the {key} of {self.name}, but {can}.")
        if (self.epsilon is None) != (self.delta is None):
            raise InvalidInput(f"Give {self.name} both epsilon and delta, or neither.")
        if self.epsilon is not None:
            number("epsilon", self.epsilon, above=0)
            number("delta", self.delta, above=0, below=1)
        if self.threshold is not None:
            whole_number("threshold", self.threshold, at_least=2)


class ConfigBounds(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one key of `config` may be. With no field set, it may be anything."""

    min: float | None = None
    max: float | None = None
    values: Collection[Any] | None = None

    def __post_init__(self) -> None:
        for name, open_end in (("min", -math.inf), ("max", math.inf)):
            given = getattr(self, name)
            bound = None if given in (None, open_end) else number(name, given)
            structs.force_setattr(self, name, bound)
        if self.min is not None and self.max is not None and self.min > self.max:
            raise InvalidInput(f"min={self.min:g} is above max={self.max:g}.")
        if self.values is not None:
            values = sorted(_listed(self.values), key=repr)
            if not all(same_value(each, each) for each in values):
                raise InvalidInput(f"values must be numbers, texts or bools, not {values!r:.100}.")
            structs.force_setattr(self, "values", tuple(values))

    def admits(self, value: Any) -> bool:
        if self.values is not None and not any(same_value(value, each) for each in self.values):
            return False
        if self.min is None and self.max is None:
            return True
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)

    def __str__(self) -> str:
        ends = (("at least", self.min), ("at most", self.max))
        said = [f"{words} {bound:g}" for words, bound in ends if bound is not None]
        return " and ".join(said + ([] if self.values is None else [f"one of {self.values}"]))


class SitePolicy(Struct, frozen=True, kw_only=True):
    """What a site allows to leave it, whatever the coordinator asks. Pass it to `join`.

    The site checks the rules when a run is offered, and again on every turn. It declines a run that
    does not fit before any answer leaves, and both ends are told the rule. When its turns or its
    privacy budget are spent, it *retires*: it sends no more, the run goes on, and it still gets the
    final model.

    ```python
    from fedcore.privacy import ExampleDP
    from fedcore_adapters.http import SitePolicy

    policy = SitePolicy(
        min_rows=20,
        withhold=["hiv"],
        config={"batch_size": (32, None), "optimizer": {"sgd", "adam"}, "epochs": None},
        privacy=ExampleDP(epsilon=3, delta=1e-5, clip=1.0),
    )
    ```
    """

    min_rows: int = 0
    """The fewest rows to train on, or the fewest complete rows for a study. With `LocalSGD` and no
    local noise it also bounds `steps` times `batch_size`, since one step on a small batch gives
    those rows away."""
    min_cell: int = 0
    """The smallest count of rows that may leave. A smaller split is not tested. If the site
    requires secure aggregation, a study's smaller counts may go into the masked sum."""
    withhold: Collection[str] = ()
    """Columns that no run may read. Only the letters and digits of a name count, in any case."""
    require: Collection[Any] = ()
    """Mechanisms that the run itself must have, each as a name or as a dict of its `name` and its
    weakest settings: "SecureAggregation" with its lowest `threshold`, "LocalDP" or "ExampleDP" with
    the most `epsilon` and its `delta`, or "CentralDP".

    Each round is held to the threshold, and the ledger is charged for the noise that each turn
    really has. Secure aggregation and `CentralDP` still rely on a coordinator that keeps to the
    protocol: of `CentralDP`, a site can see only that its update is clipped.
    """
    config: Mapping[str, Any] | None = None
    """The keys of `config` that a coordinator may set, in tests too. Each has `(min, max)`, a set
    of values, or `None` for any value. `None` in place of the dict allows every key."""
    max_turns: int | None = None
    """The most turns of training, or questions of a study, over all runs with one `state_dir`. The
    site runs as many tests, and one more for the starting model."""
    share_errors: bool = False
    """Whether the text of errors and warnings may leave, which can quote data. Beside local noise
    it never does."""
    privacy: Any = None
    """The site's own `ExampleDP` or `LocalDP`, which needs nothing from the coordinator.

    `epsilon` is the budget of all runs together, and the first run spreads it over its rounds. To
    make it last longer, give a `noise_multiplier` too. The noise comes from the site's own secret
    keys, not from the run's seed. A turn is paid for before it runs, and if the last one is asked
    for again it gets the same bytes, so the noise cannot be averaged away. No count or metric
    leaves unless the mechanism has `client_metrics=True`, and every study is declined.
    """
    public_rows: int = 1
    """The number of rows that the site claims, and so its update's weight, where privacy hides the
    true one. Left at 1, it causes the warning `site-weight`."""

    def __post_init__(self) -> None:
        make_plain(self)
        for name, least in (("min_rows", 0), ("min_cell", 0), ("public_rows", 1)):
            whole_number(name, getattr(self, name), at_least=least)
        if self.max_turns is not None:
            whole_number("max_turns", self.max_turns, at_least=0)
        if not isinstance(self.share_errors, bool):
            raise InvalidInput(f"share_errors must be true or false, not {self.share_errors!r}.")
        columns = _listed(self.withhold)
        if not all(isinstance(column, str) for column in columns):
            raise InvalidInput(f"withhold must list the names of columns, not {self.withhold!r}.")
        if isinstance(self.withhold, str) and "," in self.withhold:
            raise InvalidInput(f'withhold={self.withhold!r} is one name. List them: ["a", "b"].')
        structs.force_setattr(self, "withhold", tuple(columns))
        structs.force_setattr(self, "require", tuple(map(_requirement, _listed(self.require))))
        if len({each.name for each in self.require}) < len(self.require):
            raise InvalidInput("require names a mechanism twice. Keep the stricter of the two.")
        if self.config is not None:
            if not isinstance(self.config, Mapping):
                raise InvalidInput(f"config must map keys to their bounds, not {self.config!r}.")
            bounds = {key: _bounds(key, given) for key, given in self.config.items()}
            structs.force_setattr(self, "config", bounds)
        if self.privacy is not None:
            structs.force_setattr(self, "privacy", _own_mechanism(self.privacy))
            if self.share_errors:
                raise InvalidInput(
                    "share_errors cannot be combined with privacy, since no noise protects an "
                    "error's text. Leave one of them out."
                )

    @classmethod
    def from_toml(cls, path: str | PathLike[str]) -> "SitePolicy":
        """Read a policy from a TOML file with these fields as keys. An unknown key is an error.

        `privacy` is a table with the mechanism's `name`. A key under `[config]` has `[min, max]`,
        or a table with any of `min`, `max` and `values`.
        """
        from fedcore.harness import read_toml  # Slow to import, and a site may never need it.

        try:
            return _built(cls, read_toml(Path(path), "policy"))
        except InvalidInput as error:
            raise InvalidInput(f"The policy {path}: {error}") from None

    @property
    def noises(self) -> bool:
        """Whether all that leaves must carry noise, the site's own or the run's."""
        return bool(self.privacy) or any(each.name in LOCAL_MECHANISMS for each in self.require)

    def withholds(self, column: object) -> bool:
        """Whether this column is withheld, in any spelling: "HIV Status" matches "hiv_status"."""
        return _letters(str(column)) in map(_letters, self.withhold)

    def check_columns(self, columns: Iterable[object] | None) -> None:
        """Raise `PolicyRefused` if one of these columns is withheld, or may be."""
        if self.withhold and columns is None:
            raise PolicyRefused(
                "withhold", "the site cannot tell which columns its data holds. Pass columns=[...]."
            )
        if read := [column for column in columns or () if self.withholds(column)]:
            raise PolicyRefused("withhold", f"the run would read the column {read[0]!r}.")

    def check_rows(self, rows: int | None) -> None:
        """Raise `PolicyRefused` if this many rows are too few to train on."""
        rule = "min_cell" if self.min_cell > self.min_rows else "min_rows"
        if (least := getattr(self, rule)) and rows is None:
            raise PolicyRefused(rule, "the site's training data has no length. Give it a __len__.")
        if (rows or 0) < least:
            raise PolicyRefused(rule, f"the site has fewer than {least} rows to train on.")

    def check_config(self, config: Mapping[str, Any]) -> None:
        """Raise `PolicyRefused` if a coordinator may not set these values."""
        if self.config is None:
            return
        for key, value in config.items():
            if key not in self.config:
                allowed = ", ".join(self.config) or "no key"
                raise PolicyRefused("config", f"the run sets {key!r:.100}, and may set {allowed}.")
            if not self.config[key].admits(value):
                raise PolicyRefused(
                    "config",
                    f"the run sets {key}={value!r:.100}, which must be {self.config[key]}.",
                )

    def settings(self) -> dict[str, Any]:
        """The policy in plain values, as the audit log has it."""
        own = self.privacy and {"name": type(self.privacy).__name__, **structs.asdict(self.privacy)}
        return structs.asdict(self) | {"privacy": own}


def same_value(one: Any, other: Any) -> bool:
    """For values of `config`, which may be tensors. Those equal nothing."""
    plain = str | Real | None
    return isinstance(one, plain) and isinstance(other, plain) and one == other


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name.casefold())))


def _listed(given: Any) -> list[Any]:
    """One value stands for a list of one."""
    return list(given) if isinstance(given, list | tuple | Set) else [given]


def _built(kind: type[S], table: Mapping[str, Any], place: str = "") -> S:
    known = kind.__struct_fields__
    try:
        if unknown := [key for key in table if key not in known]:
            fix = did_you_mean(unknown[0], known) or f" Use {', '.join(known)}."
            raise InvalidInput(f"There is no key {unknown[0]!r}.{fix}")
        if missing := [f.name for f in structs.fields(kind) if f.required and f.name not in table]:
            raise InvalidInput(f"The key {missing[0]!r} is missing.")
        return kind(**table)
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}" if place else str(error)) from None


def _name_among(known: Collection[str], name: object, place: str) -> str:
    if not isinstance(name, str) or name not in known:
        fix = did_you_mean(name, known) or f" Name one of {', '.join(known)}."
        raise InvalidInput(f"{place} cannot be {name!r}.{fix}")
    return name


def _requirement(given: Any) -> Requirement:
    if isinstance(given, Requirement):
        return given
    if isinstance(given, Struct):  # A mechanism stands for its own settings.
        name = _name_among(_CHECKABLE, type(given).__name__, "require")
        if name in LOCAL_MECHANISMS and structs.asdict(given)["epsilon"] is None:
            raise InvalidInput(f"require: give {name} the most epsilon that the site accepts.")
        given = {"name": name, **{key: getattr(given, key) for key in _CHECKABLE[name]}}
    table = given if isinstance(given, Mapping) else {"name": given}
    _name_among(_CHECKABLE, table.get("name"), "require")
    return _built(Requirement, table, "require")


def _bounds(key: str, given: Any) -> ConfigBounds:
    if isinstance(given, ConfigBounds):
        return given
    if key in SitePolicy.__struct_fields__:
        raise InvalidInput(f"{key} is a rule, and no key of config. Write it above [config].")
    if given is None:
        given = {}
    elif isinstance(given, Set):
        given = {"values": given}
    elif isinstance(given, list | tuple) and len(given) == 2:
        given = {"min": given[0], "max": given[1]}
    elif not isinstance(given, Mapping):
        raise InvalidInput(
            f"config.{key} cannot be {given!r}. Give [min, max], or a table with min, max or "
            "values; {} allows any value."
        )
    return _built(ConfigBounds, given, f"config.{key}")


def _own_mechanism(given: Any) -> Any:
    if isinstance(given, Mapping):
        name = _name_among(LOCAL_MECHANISMS, given.get("name"), "privacy")
        settings = {key: value for key, value in given.items() if key != "name"}
        given = _built(getattr(privacy, name), settings, "privacy")
    if type(given).__name__ not in LOCAL_MECHANISMS:
        raise InvalidInput(
            f"privacy must be LocalDP(...) or ExampleDP(...), not {given!r}. A mechanism that "
            "the coordinator must take part in goes under require."
        )
    if given.key is not None:
        raise InvalidInput(
            "privacy takes no key at a site, whose noise is always fresh and secret."
        )
    return given

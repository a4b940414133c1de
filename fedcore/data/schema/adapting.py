"""A run's preprocessing, as a site with other names, codes and units reaches it."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from fedcore.data.examples import Names, as_names
from fedcore.data.inputs import Columns
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.schema.mapping import MAPPED_VERSION, ColumnMap, ColumnRule, MappedColumns
from fedcore.data.tables.cells import as_text, key_of, name_key
from fedcore.data.targets import Classes, ClassMap, LabelColumns, Quantity, listed_classes
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput


def adapted(
    run: Preprocessing,
    *,
    label: Names = None,
    classes: ClassMap | None = None,
    ignore: Names = (),
    rules: Mapping[str, ColumnRule] = {},
) -> Preprocessing:
    """`run` itself, if these change nothing. The inputs and the classes keep their meaning.

    `label` is the site's own name for that column, `classes` has its own values of each class, and
    a column in `ignore` is missing in every row.
    """
    if classes is not None and isinstance(run.target, LabelColumns):
        targets = tuple(_with_values(each, classes) for each in run.target.targets)
        run = structs.replace(run, target=structs.replace(run.target, targets=targets))
    elif classes is not None and not isinstance(run.target, LabelColumns):
        run = structs.replace(run, target=_with_values(run.target, classes))
    inputs, ignored = run.inputs, as_names(ignore)
    if not isinstance(inputs, Columns):
        if rules or ignored:
            raise InvalidInput("The run's data is no table, so it has no columns to map or ignore.")
        return run
    rules = {**rules, **_label_rules(inputs, as_names(label), rules)}
    if not rules and not ignored:
        return run
    before = inputs.column_map if isinstance(inputs, MappedColumns) else ColumnMap()
    column_map = ColumnMap(rules={**before.rules, **rules}, withheld=(*before.withheld, *ignored))
    mapped = MappedColumns(**{**structs.asdict(inputs), "column_map": column_map})
    return structs.replace(run, version=max(run.version, MAPPED_VERSION), inputs=mapped)


def _label_rules(
    inputs: Columns, labels: Sequence[str | int], rules: Mapping[str, ColumnRule]
) -> dict[str, ColumnRule]:
    """The run's own name or number for a label changes nothing: tables still match by name."""
    numbers = {str(n): name_key(name) for n, name in enumerate(inputs.header, start=1)}
    known = [name_key(name) for name in inputs.labels]
    given = [key if (key := name_key(str(n))) in known else numbers.get(key) for n in labels]
    if not labels or set(given) == set(known):
        return {}
    if len(labels) != len(known):
        raise InvalidInput(f"The run predicts {listed(inputs.labels)}. Give a `label` for each.")
    made = {}
    for theirs, own in zip(inputs.labels, labels, strict=True):
        name = next((n for n in rules if name_key(n) == name_key(theirs)), theirs)
        if (rule := rules.get(name, ColumnRule())).source not in (None, own):
            raise InvalidInput(f"Both label and columns.{name} say where the label is. Keep one.")
        made[name] = structs.replace(rule, source=own)
    return made


def _with_values(target: Classes | Quantity, classes: ClassMap) -> Classes:
    if isinstance(target, Quantity):
        raise InvalidInput("The run predicts a quantity, so it has no classes. Leave them out.")
    known = {key_of(name, target.match): n for n, name in enumerate(target.names)}
    own = listed_classes(classes, target.match)
    numbers = [known.get(key_of(as_text(name), target.match), -1) for name in own.names]
    if -1 in numbers:
        name = own.names[numbers.index(-1)]
        raise InvalidInput(f"The run has no class {name!r}. It has {listed(target.names)}.")
    return Classes(target.names, {key: numbers[n] for key, n in own.numbers.items()}, own.match)

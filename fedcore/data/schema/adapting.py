"""A run's preprocessing, as a site with other names, codes and units reaches it."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from fedcore.data.inputs import Columns
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.schema.mapping import MAPPED_VERSION, ColumnMap, ColumnRule, MappedColumns
from fedcore.data.tables.cells import as_text, name_key, value_key
from fedcore.data.targets import Classes, ClassMap
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput


def adapted(
    run: Preprocessing,
    *,
    label: str | int | None = None,
    classes: ClassMap | None = None,
    ignore: Sequence[str | int] | str | int = (),
    rules: Mapping[str, ColumnRule] = {},
) -> Preprocessing:
    """`run` itself, if these change nothing. The inputs and the classes keep their meaning.

    `label` is the site's own name for that column, `classes` has its own values of each class, and
    a column in `ignore` is missing in every row.
    """
    if classes is not None:
        run = structs.replace(run, target=_with_values(run, classes))
    inputs, ignored = run.inputs, [ignore] if isinstance(ignore, str | int) else list(ignore)
    if not isinstance(inputs, Columns):
        if rules or ignored:
            raise InvalidInput("The run's data is no table, so it has no columns to map or ignore.")
        return run
    if label is not None and name_key(str(label)) != name_key(inputs.label):
        name = next((n for n in rules if name_key(n) == name_key(inputs.label)), inputs.label)
        if (rule := rules.get(name, ColumnRule())).source not in (None, label):
            raise InvalidInput(f"Both label and columns.{name} say where the label is. Keep one.")
        rules = {**rules, name: structs.replace(rule, source=label)}
    if not rules and not ignored:
        return run
    before = inputs.column_map if isinstance(inputs, MappedColumns) else ColumnMap()
    column_map = ColumnMap(rules={**before.rules, **rules}, withheld=(*before.withheld, *ignored))
    mapped = MappedColumns(**structs.asdict(inputs) | {"column_map": column_map})
    return structs.replace(run, version=MAPPED_VERSION, inputs=mapped)


def _with_values(run: Preprocessing, classes: ClassMap) -> Classes:
    if not run.labels:
        raise InvalidInput("The run predicts a quantity, so it has no classes. Leave them out.")
    known, numbers = {value_key(name): n for n, name in enumerate(run.labels)}, dict[str, int]()
    for name, values in classes.items():
        if (number := known.get(value_key(as_text(name)))) is None:
            raise InvalidInput(f"The run has no class {name!r}. It has {listed(run.labels)}.")
        for value in [values] if isinstance(values, str | int | float) else values:
            if numbers.setdefault(value_key(as_text(value)), number) != number:
                raise InvalidInput(f"`classes` lists {value!r} twice. Give it to one class.")
    return Classes(run.labels, numbers)

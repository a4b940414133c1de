"""From the sources that `load` is given to labelled examples."""

from collections.abc import Sequence

from msgspec.structs import replace

from fedcore.data.examples import Examples
from fedcore.data.inputs import Arrays, Columns
from fedcore.data.preprocessing import Preprocessing
from fedcore.data.schema.misfits import MatchedTable
from fedcore.data.sources.idx import read_digits
from fedcore.data.sources.images import ImageForm
from fedcore.data.sources.opening import Source, read_source, read_test_source
from fedcore.data.sources.splits import without_unlabelled_tests
from fedcore.data.tables.options import TableOptions
from fedcore.data.targets import Task
from fedcore.errors import InvalidInput


def read_examples(
    source: Source,
    test: Source,
    labels: Sequence[str | int],
    task: Task | None,
    options: TableOptions | None,
    image_size: int | tuple[int, int] | None,
    fitted: Preprocessing | None,
    notes: list[str],
) -> Examples:
    known = fitted.inputs if fitted and isinstance(fitted.inputs, Columns) else None
    labels = known.labels if known else labels
    options = options or (known.options if known else TableOptions())
    names = list(map(str, labels))
    form = ImageForm.of_size(image_size)
    if fitted and isinstance(fitted.inputs, Arrays):
        form = ImageForm.of_shape(fitted.inputs.given)
    parts = read_digits() if _is_unset(source) else read_source(source, names, options, notes, form)
    if image_size is not None and not any(part.from_images for part in parts):
        raise InvalidInput("image_size is for a folder of images. Leave it out.")
    if not _is_unset(test):
        if any(part.is_test for part in parts):
            notes.append("`test` replaces the source's own test set, which is not used.")
        parts = [part for part in parts if not part.is_test]
        if parts and parts[0].x is not None:
            form = ImageForm.of_shape(parts[0].x.shape[1:])
        parts += read_test_source(test, names, options, notes, form)
    elif not known:
        parts = without_unlabelled_tests(parts, names, notes)
    if known:
        matches = [MatchedTable.of(known, part.table) for part in parts]
        notes += [misfit for each in matches for misfit in each.misfits]
        parts = [replace(part, table=m.table) for part, m in zip(parts, matches, strict=True)]
    return Examples.gather(parts, labels, task, notes)


def _is_unset(source: Source) -> bool:
    return isinstance(source, list | tuple) and not source

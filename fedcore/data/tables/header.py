"""Where a table's names and its first row of data are, judged by its first few hundred rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from itertools import pairwise
from statistics import median_high

from fedcore.data.tables import cells as spelling
from fedcore.data.tables.grid import Row
from fedcore.errors import InvalidInput

_LONGEST_PREAMBLE = 100


class Profile:
    """What the rows of a table look like, so that those that are no data stand out."""

    def __init__(self, rows: Sequence[list[str]]) -> None:
        widths = Counter(map(len, rows))
        self.width = max(widths, key=lambda width: (width > 1, widths[width], width))
        regular = [cells for cells in rows if len(cells) == self.width]
        self.needed = max(i + 1 for cells in regular for i, cell in enumerate(cells) if cell)
        """Cells that a row cannot do without; any after them come from closing separators."""
        self.filled = median_high(sum(map(bool, cells)) for cells in regular)
        self.counts = [Counter(column) for column in zip(*regular, strict=True)]
        self._is_number = cache(lambda cell: bool(spelling.readings(cell)))
        self._is_missing = cache(lambda cell: spelling.fold(cell) in spelling.NO_NUMBER)
        later = regular[len(regular) // 2 :]
        self._numeric = [self._mostly_numbers(column) for column in zip(*later, strict=True)]

    def is_full(self, cells: list[str]) -> bool:
        """Whether a row is too wide to be a title."""
        return sum(map(bool, cells)) > self.filled / 2 and len(cells) >= self.needed - 1

    def fits(self, cell: str, column: int) -> bool | None:
        """Whether a cell looks like the rest of its column; None if there is no telling."""
        if column >= self.width or self._is_missing(cell):
            return None
        if self._numeric[column]:
            return self._is_number(cell)
        counts = self.counts[column]
        if counts[cell] > 1:
            return True
        others_seen_once = list(counts.values()).count(1) - 1
        return False if counts.total() > 3 and others_seen_once <= counts.total() / 20 else None

    def likeness(self, cells: list[str]) -> int:
        """Above 0 for a row that looks like data, below 0 for one that looks like names."""
        votes = [self.fits(cell, column) for column, cell in enumerate(cells)]
        numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10]
        steps = {after - before for before, after in pairwise(numbers)}
        # Years or wavelengths can be names, and pandas numbers columns that have none from 0.
        if len(numbers) >= max(3, self.needed - 2) and len(steps) == 1 and steps != {0}:
            counted = numbers[:2] == [0, 1] and self._is_unusual(cells)
            if counted or False in votes:
                return -1
        return votes.count(True) - votes.count(False)

    def as_names(self, cells: list[str]) -> tuple[int, int]:
        """How good a header a row makes: titles, group names and units have gaps or repeats."""
        return len(set(cells) - {""}), -sum(map(self._is_number, cells))

    def is_units(self, cells: list[str]) -> bool:
        """Whether a row has words wherever the others have numbers."""
        votes = [
            self.fits(cell, i) for i, cell in enumerate(cells[: self.width]) if self._numeric[i]
        ]
        words = votes.count(False)
        return True not in votes and (
            words > 1 or (len(votes) > 1 and self.likeness(cells) < 0 < words)
        )

    def _mostly_numbers(self, column: Sequence[str]) -> bool:
        present = [cell for cell in column if not self._is_missing(cell)]
        return sum(map(self._is_number, present)) > len(present) / 2

    def _is_unusual(self, cells: list[str]) -> bool:
        return any(counts[cell] == 1 for cell, counts in zip(cells, self.counts, strict=False))


def find_header(
    head: Sequence[Row], profile: Profile, names: Collection[str], told: int | None, source: str
) -> int | None:
    """The index in `head` of the row of names, if there is one. `names` are some to expect."""
    if told is False:
        return None
    if told is not None and told is not True:
        for index, (line, _) in enumerate(head):
            if line == told:
                return index
        raise InvalidInput(f"header is {told}, but {source} has no names on that line.")
    top = [(i, cells) for i, (_, cells) in enumerate(head[:_LONGEST_PREAMBLE])]
    full = {index: cells for index, cells in top if profile.is_full(cells)}
    expected = {spelling.name_key(name) for name in names if not name.isdecimal()}
    naming, above_data = [], []
    for index, cells in full.items():
        if any(
            spelling.name_key(cell) in expected and not profile.fits(cell, column)
            for column, cell in enumerate(cells)
        ):
            naming.append(index)
    for index, cells in full.items():
        likeness = profile.likeness(cells)
        if likeness > 0:
            break
        if likeness < 0:
            above_data.append(index)
    else:
        if not (naming or above_data or told):
            raise InvalidInput(
                f"{source} holds only text, so its first row may be names or data. "
                "Give the label by its name, or set header=true or header=false."
            )
    if candidates := naming or above_data:
        return max(candidates, key=lambda index: profile.as_names(full[index]))
    return next(iter(full), 0) if told else None

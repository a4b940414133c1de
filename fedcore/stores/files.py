"""The sets of tensors that the log names: in files, or in memory for a run without a folder."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedcore import codec
from fedcore.errors import RunDamaged
from fedcore.stores import disk
from fedcore.stores.database import Database
from fedcore.weights import Weights, privately_held, size_of

FILE_NAME = re.compile(r"round-\d+-\d+(\.snapshot)?(\.server)?\.fct")


class TensorFiles:
    """A name is a path, from the run folder if it lies inside."""

    def __init__(self, database: Database, root: Path | None) -> None:
        self.root = root
        self._database = database
        self._held: dict[str, Weights] = {}

    def rounds(self, role: str, up_to: int = 2**63 - 1) -> list[int]:
        query = "SELECT round FROM files WHERE role = ? AND round <= ? ORDER BY round"
        return [round for (round,) in self._database.rows(query, role, up_to)]

    def find(self, role: str, round: int) -> tuple[str, disk.Written] | None:
        query = "SELECT path, bytes, digest FROM files WHERE role = ? AND round = ?"
        for name, size, digest in self._database.rows(query, role, round):
            return name, disk.Written(size, digest)
        return None

    def read(self, role: str, round: int) -> Weights | None:
        if (file := self.find(role, round)) is None:
            return None
        name, written = file
        if self.root is None:
            held = self._held.get(name)
            return held and {key: tensor.clone() for key, tensor in held.items()}
        try:
            problem = disk.problem_with(self.root / name, written)
            if problem is None:
                with (self.root / name).open("rb") as stream:
                    return codec.read(stream, max_bytes=None)
        except FileNotFoundError:
            problem = f"{self.root / name} is missing"
        if self.find(role, round) is None:  # The run deleted it meanwhile.
            return None
        raise RunDamaged(f"{problem}. Restore it from a copy, or use another round.")

    def write(self, name: str, tensors: Weights) -> disk.Written:
        if self.root is None:
            self._held[name] = tensors
            return disk.Written(size_of(tensors.values()), "")
        disk.make_folder((self.root / name).parent)
        return disk.write(self.root / name, partial(codec.write, tensors=tensors))

    def duplicate(self, source: str, name: str) -> None:
        if self.root is None:
            self._held[name] = self._held[source]
        else:
            disk.make_folder((self.root / name).parent)
            disk.duplicate(self.root / source, self.root / name)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            if self.root is None:
                del self._held[name]
            elif FILE_NAME.fullmatch(Path(name).name):  # Whatever a stranger's log may name.
                with suppress(OSError):  # The next start sweeps it up.
                    (self.root / name).unlink()

    def outlast_executor(self) -> None:
        """Move what a run in memory keeps out of the executor's memory, so that it can be freed."""
        moved = {id(each): each for each in self._held.values()}
        moved = {key: privately_held(each) for key, each in moved.items()}
        self._held.update({name: moved[id(each)] for name, each in self._held.items()})

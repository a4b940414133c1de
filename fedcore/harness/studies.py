"""A study in plain values, as a TOML file or the command line gives it."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from fedcore.data.schema.mapping import ColumnMap, ColumnRule
from fedcore.data.tables.options import TableOptions
from fedcore.errors import InvalidInput
from fedcore.executors import Processes
from fedcore.harness.arguments import as_list, call, located, suggestion
from fedcore.harness.predictor import Predictor
from fedcore.harness.registry import PartSpec, build, is_reference, resolve
from fedcore.harness.sites.schema_file import column_rules
from fedcore.ports.executor import Executor

if TYPE_CHECKING:
    from fedcore.analytics import Study

JOBS: dict[str, Callable[[], Any]] = {
    # Imported on use, since `serve` reads every file through this module, with or without scipy.
    name: partial(pkgutil.resolve_name, f"fedcore.analytics:{kind}")
    for name, kind in {
        "describe": "Describe",
        "glm": "GLM",
        "cox": "Cox",
        "km": "KaplanMeier",
        "trees": "BoostedTrees",
        "evaluate": "Evaluate",
    }.items()
}
_CLASS_NAMES = {"kaplanmeier": "km", "boostedtrees": "trees"}


class StudyData(Struct, frozen=True):
    """The [data] table, for a study on this machine."""

    source: list[str] | dict[str, str]
    """A file for each site, or a folder of them; or the files by the sites' names."""
    site_column: str | None = None
    names: list[str] = []
    table: TableOptions | None = None
    columns: dict[str, Any] = {}
    """As in a site's own file."""

    def clients(self, folder: Path) -> Mapping[str, Path] | Path:
        if isinstance(self.source, dict):
            return {name: folder / Path(path).expanduser() for name, path in self.source.items()}
        files = []
        for path in (folder / Path(each).expanduser() for each in self.source):
            files += (
                sorted(f for f in path.glob("[!.~]*") if f.is_file()) if path.is_dir() else [path]
            )
        if self.site_column is not None:
            if len(files) != 1:
                raise InvalidInput("site_column cuts one table into sites. Name only one file.")
            return files[0]
        if len({file.resolve() for file in files}) < len(files):
            raise InvalidInput("A file is named twice, so its rows would count twice.")
        names = [file.stem for file in files]
        return dict(
            zip(names if len(set(names)) == len(files) else map(str, files), files, strict=True)
        )

    def column_map(self) -> ColumnMap | None:
        rules = {name: ColumnRule(source=place) for place, name in enumerate(self.names, 1)}
        with located("data"):
            own = column_rules(self.columns)
        for name, rule in own.items():
            placed = name in rules and rule.source is None
            rules[name] = structs.replace(rule, source=rules[name].source) if placed else rule
        return ColumnMap(rules=rules) if rules else None


class _StudyTable(Struct, frozen=True):
    study: dict[str, Any]
    data: StudyData | None = None
    privacy: PartSpec | list[PartSpec] | None = None
    workers: int = 0
    client_timeout: float | None = None


class StudySettings(Struct, frozen=True):
    job: Any
    data: StudyData | None
    workers: int
    folder: Path
    others: dict[str, Any]
    """Further arguments of `Study`."""

    @classmethod
    def of(cls, table: Mapping[str, Any], folder: Path) -> "StudySettings":
        """Paths begin at `folder`."""
        whole = call(_StudyTable, table)
        settings = dict(whole.study)
        others = {
            "privacy": [build("privacy", each, folder) for each in as_list(whole.privacy)],
            "client_timeout": whole.client_timeout,
        }
        with located("study"):
            if "min_cell" in settings:
                others |= call(_min_cell, {"min_cell": settings.pop("min_cell")})
            kind = _job_class(settings.pop("job", None), folder)
            if isinstance(model := settings.get("model"), str):
                path = folder / Path(model).expanduser()
                settings["model"] = path if path.suffix == ".json" else Predictor(path)
            job = call(kind, settings, beside=("job", "min_cell"))
        return cls(job, whole.data, whole.workers, folder, others)

    def study(
        self,
        executor: Executor | None,
        sites: Sequence[str] | None,
        run_dir: Path | None,
        subscribers: Sequence[Callable[[Any], Any]],
    ) -> "Study[Any]":
        """At real `sites`, or else on the files of [data]."""
        from fedcore.analytics import Study

        shared = {"run_dir": run_dir, "subscribers": subscribers, **self.others}
        if sites is not None:
            return Study(self.job, sites, executor=executor, **shared)
        if self.data is None:
            raise InvalidInput("Name the sites' tables in [data] source, or use `fedcore serve`.")
        return Study(
            self.job,
            self.data.clients(self.folder),
            executor=Processes(self.workers) if self.workers else None,
            site_column=self.data.site_column,
            table=self.data.table,
            column_map=self.data.column_map(),
            **shared,
        )


def _min_cell(min_cell: int) -> dict[str, Any]:
    return {"min_cell": min_cell}


def _job_class(name: Any, folder: Path) -> Any:
    if is_reference(name):
        return resolve(name, folder)
    if (key := _CLASS_NAMES.get(str(name).lower(), str(name).lower())) not in JOBS:
        raise InvalidInput(f'Say which job, as in job = "glm". {suggestion(str(name), JOBS)}')
    return JOBS[key]()

"""--rename. A column keeps its field in the files, and gets another name everywhere else."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from catalog.db.records import Dataset, Settings
from catalog.db.sqltext import names_in
from loaders.errors import ShardcatError, UsageError, unknown

T = TypeVar("T")


def check(rename: Mapping[str, str]) -> None:
    new = list(rename.values())
    for name in new:
        if not name.strip() or not name.isprintable() or name == "sample_id":
            raise UsageError(f"--rename cannot give a column the name {name!r}. Choose another.")
        if name in rename or new.count(name) > 1:
            raise UsageError(f"--rename uses {name!r} twice. Give each column a name of its own.")


def renamed(settings: Settings, asked: Mapping[str, str]) -> Settings:
    """With these names too. Options may name a column as its files do, or as it was renamed."""
    rename = settings.rename | {settings.stored_name(old): new for old, new in asked.items()}
    check(rename := {old: new for old, new in rename.items() if old != new})

    def name(given: str) -> str:
        return rename.get(stored := settings.stored_name(given), stored)

    def keyed(values: dict[str, T]) -> dict[str, T]:
        return {name(key): value for key, value in values.items()}

    return replace(
        settings,
        rename=rename,
        files=keyed(settings.files),
        found_files=list(map(name, settings.found_files)),
        payload=keyed(settings.payload),
        tokens=settings.tokens and name(settings.tokens),
        domain=settings.domain and name(settings.domain),
    )


def rename_columns(dataset: Dataset, before: Settings) -> None:
    """Those that the dataset has already. `Schema` names the new ones."""
    rename, calls = dataset.settings.rename, dataset.settings.annotations
    for column in (c for c in dataset.columns if c.part not in dataset.annotations):
        stored = before.stored_name(column.name)
        if (name := rename.get(stored, stored)) == column.name:
            continue
        if any(other.name == name for other in dataset.columns):
            raise taken(dataset, name)
        for part, call in calls.items():
            read = {word for argument in call.values() for word in names_in(str(argument))}
            if {column.name.lower(), column.sql_name.lower()} & read:
                raise ShardcatError(
                    f"The annotation {part!r} of {dataset.name!r} reads {column.name!r}, so that "
                    "cannot be renamed. Build the files under another --name."
                )
        column.name, column.sql_name = name, ""


def check_found(dataset: Dataset, asked: Mapping[str, str]) -> None:
    annotations = dataset.annotations
    own = [column.name for column in dataset.columns if column.part not in annotations]
    for old, new in asked.items():
        if new not in own:
            raise unknown("column", old, f"For --rename, the dataset {dataset.name!r}", own)


def taken(dataset: Dataset, name: str) -> ShardcatError:
    return ShardcatError(
        f"The dataset {dataset.name!r} already has a column {name!r}. --rename to another name."
    )

"""Column names from the first line of a CSV or TSV."""

import re
from collections.abc import Sequence

from loaders import limits
from loaders.formats.base import File
from loaders.naming import distinct

NAME_THEM = "If it has no header, name its cells with --columns a,b,c."


def names_in(file: File, cells: Sequence[str]) -> list[str]:
    """The header's names, all different. A cell with none is `column_<place>`."""
    limits.COLUMNS.check(len(cells), f"The count of columns in {file.path}")
    return distinct([cell.strip() or f"column_{at}" for at, cell in enumerate(cells, 1)])


def is_unnamed(name: str) -> bool:
    return re.fullmatch(r"column_\d+", name) is not None


def note_unnamed(file: File, filled: Sequence[str]) -> None:
    """Given the columns that are kept. Leading ones may lack a name, as pandas' index does."""
    named = [at for at, name in enumerate(filled) if not is_unnamed(name)]
    if named and not file.options.columns and len(named) < len(filled) - named[0]:
        file.warnings.append(
            f"{file.path} has values in columns that its first line does not name. "
            "If its header spans two lines, keep only one."
        )

"""The options of `query -o`, and those that it shares with `select`, `mix` and `trace`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from catalog.options import (
    COLUMNS,
    NAMED_PATHS,
    SWITCH,
    CommandOptions,
    Kind,
    Option,
    PathLike,
    words_of,
)
from catalog.query.recipe import Recipe
from catalog.query.reuse import Command, later_options
from catalog.query.run import as_text
from catalog.query.runs import State

SQL = Kind("Query", "SQL", lambda query, flag: as_text(query))
"""Text, or in Python a SQLAlchemy expression."""

WithOption = Annotated[
    Mapping[str, PathLike],
    Option(
        NAMED_PATHS,
        "Make a manifest, or a Parquet, CSV, TSV, JSONL or .txt file, a table for the SQL. "
        "A .txt "
        "file has the one column `value`. May be repeated.",
        "NAME=FILE",
    ),
]
RefOption = Annotated[
    Sequence[str],
    Option(
        COLUMNS,
        "Mark a column as references to other samples, whose rows then come with this one. It "
        "holds sample ids, or values of that dataset's KEY, singly or in lists. May be repeated.",
        "COL[=DATASET.KEY]",
    ),
]
AllowIncompleteOption = Annotated[
    bool,
    Option(
        SWITCH,
        "Write the manifest even if it reads an annotation that is unfinished or outdated, or "
        "that one of the datasets lacks, or a length that remote Parquet lacks.",
    ),
]
ReuseOption = Annotated[
    bool,
    Option(
        SWITCH,
        "Keep OUT if this command made it from the same inputs. It takes a lock, so every rank "
        "may run the command, and one of them writes.",
        recorded=False,
    ),
]
StateOption = Annotated[
    State,
    Option(
        Kind("State", "FILE"),
        "The run's saved state: a loader's state_dict() as JSON, a checkpoint-N folder of the "
        "Trainer, or a Lightning .ckpt.",
    ),
]


@dataclass(frozen=True, kw_only=True)
class ManifestRequest(CommandOptions):
    """What `query -o` is asked for. Recipes have the options in this order."""

    sql: str
    ref: RefOption = field(default_factory=list)
    allow_incomplete: AllowIncompleteOption = False
    with_: WithOption = field(default_factory=dict)
    reuse: ReuseOption = False

    def command(self) -> Command:
        """As --reuse knows it."""
        options = self.sql, self.ref, list(self.with_), *later_options(self, ("ref", "with_"))
        return Command(repr(options), " ".join([self.sql, *self.ref]), self.with_.values())

    def words(self, recipe: Recipe) -> list[str]:
        """As a recipe has it."""
        # The leading space keeps a comment from being taken for an option.
        sql = " " * self.sql.startswith("-") + self.sql
        return ["query", sql, *words_of(self.given() | {"with_": recipe.tables(self.with_)})]

"""A command's options, declared once, as the fields of a dataclass.

    @dataclass(frozen=True, kw_only=True)
    class Draw(CommandOptions):
        max_rows: Annotated[int | None, Option(COUNT, "Take at most N rows.")] = None

That field gives the flag `--max-rows` and its help (`catalog.cli.options.flags_of`), the keyword
`max_rows=` of a method (`keywords_of`), and the words `--max-rows 5000` of a recipe (`given` and
`words_of`). It holds the value as its `Kind` has converted it: 5000, where the user wrote "5k".
"""

import inspect
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, Field, dataclass, fields, replace
from functools import cache, wraps
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar, cast

from catalog.jobs.cluster import Cluster, cluster_or_workers
from loaders.errors import UsageError
from loaders.units import parse_count, whole_number

PathLike: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str]
Method = TypeVar("Method", bound=Callable[..., Any])

REQUIRED = inspect.Parameter.empty
"""The default of an option that has none."""


@dataclass(frozen=True)
class Kind:
    """What sort of value an option takes, in Python and on the command line."""

    accepts: str
    """The keyword's type, as the method's signature shows it."""
    metavar: str = ""
    convert: Callable[[Any, str], Any] = lambda value, flag: value
    """From the keyword's value to the field's. It gets the flag too, to name in an error."""
    _: KW_ONLY
    word: type = str
    """The type of the word after the flag. `bool` means that none follows."""
    choices: Sequence[str] = ()
    repeats: bool = False
    from_words: Callable[[Sequence[str], str], Any] = lambda words, metavar: words
    """From the words of a flag that repeats to the keyword's value."""
    is_path: bool = False
    """The value may start with a path from the working folder."""


@dataclass(frozen=True)
class Option:
    """Makes a field an option, when it stands in the field's `Annotated` type."""

    kind: Kind
    help: str
    """What it does. The flag's help adds the field's default, unless that is None or False."""
    metavar: str = ""
    _: KW_ONLY
    recorded: bool = True
    """False if it changes only how the work is done, so that no recipe or digest has it."""
    keyword: str = ""
    """Only where it is not the field's name."""
    flag: str = ""
    """Only where it is not spelled as the keyword is."""
    name: str = ""
    default: Any = None
    """This and `name` are taken from the field."""

    def of(self, field: Field[Any]) -> Self:
        """With the blanks filled in. A field that is an empty list or dict defaults to None."""
        keyword = self.keyword or field.name
        unset = REQUIRED if field.default_factory is MISSING else None
        return replace(
            self,
            name=field.name,
            keyword=keyword,
            flag=self.flag or _flag(keyword),
            metavar=self.metavar or self.kind.metavar,
            default=unset if field.default is MISSING else field.default,
        )


class CommandOptions:
    """The base of such a dataclass. Fields with no `Option` hold the command's arguments."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @classmethod
    def options(cls) -> list[Option]:
        """In the order of the fields, with inherited ones last."""
        own = inspect.get_annotations(cls)
        return [
            option.of(field)
            for field in sorted(fields(cls), key=lambda field: field.name not in own)
            for option in getattr(field.type, "__metadata__", ())
        ]

    @classmethod
    def parse(cls, **keywords: Any) -> Self:
        """From a method's keywords, and the fields that are no options."""
        values = take_values(cls.options(), keywords)
        return cls(**values, **keywords)

    def value_of(self, option: Option) -> Any:
        return getattr(self, option.name)

    def given(self) -> dict[str, Any]:
        """The recorded options that are not at their defaults, by keyword."""
        values = ((option, self.value_of(option)) for option in self.options())
        return {
            option.keyword: value
            for option, value in values
            if option.recorded and value not in (option.default, [], {})
        }


def take_values(options: Sequence[Option], keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove these options from the keywords. Gives their converted values, by field."""
    values = {}
    for option in (option for option in options if option.keyword in keywords):
        value = keywords.pop(option.keyword)
        if value is not None or option.default is not None:
            values[option.name] = option.kind.convert(value, option.flag)
    return values


def keywords_of(command: type[CommandOptions]) -> Callable[[Method], Method]:
    """Show a method's `**options` as the command's keywords, and refuse any others."""

    def decorate(method: Method) -> Method:
        declared = inspect.signature(method, eval_str=True)
        named = [p for p in declared.parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = [_parameter(o) for o in command.options() if o.keyword not in declared.parameters]
        signature = declared.replace(parameters=[*named, *added])

        @wraps(method)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{method.__qualname__}(): {error}") from None
            return method(*arguments, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Method, checked)

    return decorate


def lazy_keywords_of(command: Callable[[], type[CommandOptions]]) -> Callable[[Method], Method]:
    """As `keywords_of`, but `command` is asked for the dataclass when the method is first used."""

    def decorate(method: Method) -> Method:
        return cast(Method, _LazyMethod(lambda: keywords_of(command())(method)))

    return decorate


class _LazyMethod:
    """Stands in a class for a method, which it makes when that is first looked up."""

    def __init__(self, make: Callable[[], Callable[..., Any]]) -> None:
        self._made = cache(make)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._made().__get__(instance, owner)


def _parameter(option: Option) -> inspect.Parameter:
    accepts = option.kind.accepts + " | None" * (option.default is None)
    return inspect.Parameter(
        option.keyword, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=accepts
    )


def words_of(keywords: Mapping[str, Any]) -> Iterator[str]:
    """Keywords as the command line spells them. Those that are None or False are left out."""
    for keyword, value in keywords.items():
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None and item is not False:
                yield from [_flag(keyword)] if item is True else [_flag(keyword), str(item)]


def _flag(keyword: str) -> str:
    return "--" + keyword.rstrip("_").replace("_", "-")


# The kinds that several commands take.


def one_of(*choices: str) -> Kind:
    def check(value: str, flag: str) -> str:
        if value not in choices:
            *others, last = choices
            raise UsageError(f"{flag} is {value!r}. Choose {', '.join(others)} or {last}.")
        return value

    return Kind("str", convert=check, choices=choices)


def name_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def as_pairs(word: str) -> list[tuple[str, str]]:
    """Each way to read it as A=B, since either side may hold a `=`."""
    pairs = [(word[:at], word[at + 1 :]) for at, sign in enumerate(word) if sign == "="]
    return pairs or [(word, "")]


def _named_paths(given: Sequence[str], metavar: str) -> dict[str, str]:
    paths: dict[str, str] = {}
    for word in given:
        pairs = as_pairs(word)
        name, path = next((pair for pair in pairs if os.path.exists(pair[1])), pairs[0])
        if not name or not path or name in paths:
            raise UsageError(f"{word!r}. Give {metavar}, and each NAME only once.")
        paths[name] = path
    return paths


def _path_text(value: object, flag: str) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


SWITCH = Kind("bool", "", lambda value, flag: bool(value), word=bool)
TEXT = Kind("str", "NAME")
COLUMN = Kind("str", "COL")
COLUMNS = Kind("str | Sequence[str]", "COL", lambda value, flag: name_list(value), repeats=True)
INTEGER = Kind("int", "N", lambda value, flag: operator.index(value), word=int)
POSITIVE = Kind("int", "N", lambda value, flag: whole_number(flag, value), word=int)
COUNT = Kind("int | str", "N", parse_count)
"""It may have a suffix, as in 2.5M or 30B."""
NUMBER = Kind("float", "N", word=float)
PATH = Kind("str | PathLike", "FILE", _path_text, is_path=True)
NAMED_PATHS = Kind("Mapping[str, str | PathLike]", repeats=True, from_words=_named_paths)


@dataclass(frozen=True, kw_only=True)
class Parallel(CommandOptions):
    """The options of every command that works shard by shard."""

    worker_count: Annotated[
        int | None,
        Option(
            POSITIVE,
            "How many processes to use; 1 runs in this one.  "
            "[default: one per core up to 32, or 1 for a small job]",
            keyword="workers",
            recorded=False,
        ),
    ] = None
    ray: Annotated[
        str | None,
        Option(
            TEXT,
            "Run on the Ray cluster at this address; `local` starts one. Every node needs "
            "shardcat, and access to the shards.",
            "ADDRESS",
            recorded=False,
        ),
    ] = None

    @property
    def workers(self) -> Cluster | int | None:
        """Where the work is to run. None leaves that to the size of the job."""
        return cluster_or_workers(self.ray, self.worker_count)

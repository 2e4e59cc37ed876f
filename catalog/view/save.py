"""Write the chosen rows as a manifest, by the `catalog query` command that the page shows."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, replace

from catalog.api import Catalog
from catalog.view.scope import MANIFEST, Scope, opened, spelled
from catalog.view.search import Search, condition_of
from catalog.view.session import Messages, Session
from loaders.errors import UsageError
from loaders.storage import paths

_SUFFIX = ".manifest"
_NAME = re.compile(r"\w[^/\\]*")


@dataclass(frozen=True)
class Saving(Search):
    name: str = ""
    replace: bool = False


def save(session: Session, ask: Saving) -> Messages:
    name = ask.name.strip().removesuffix(_SUFFIX) + _SUFFIX
    if not (_NAME.fullmatch(name) and name.isprintable()):
        raise UsageError(
            f"A manifest is saved in {os.getcwd()}. Give it a name with no folder, that starts "
            "with a letter or a digit."
        )
    with opened(session, replace(ask, hits=None)) as scope:
        rows = scope.rows(*[condition_of(scope, ask)] if ask.find else [])
        sql = f"SELECT {_carried(scope)} {rows}"
        tables = {MANIFEST: _short(scope.manifest.path)} if scope.manifest else {}
    words = ["catalog", "query", sql, "-o", name]
    words += [word for table, file in tables.items() for word in ("--with", f"{table}={file}")]
    if session.db.path != Catalog().path:
        words += ["--db", _short(str(session.db))]
    yield {"command": " ".join(map(_for_shell, words)), "path": os.path.abspath(name)}

    if os.path.islink(name):
        raise UsageError(f"{name} is a link. Choose another name.")
    if os.path.realpath(name) == os.path.realpath(session.manifest or ""):
        raise UsageError(f"{name} is the manifest on view. Choose another name.")
    if os.path.exists(name) and not ask.replace:
        yield {"exists": True}
        return
    sys.argv = words  # A manifest records the command that made it.
    (catalog := Catalog(session.db.path))._db = session.db
    yield {"rows": catalog.manifest(sql, os.path.abspath(name), with_=tables).rows}


def _carried(scope: Scope) -> str:
    """Token counts come along, since `Pack` and `mix` plan from them."""
    if scope.manifest:
        return f"{MANIFEST}.*"
    if not any(scope.has("tokens")):
        return "sample_id"
    columns = (scope.datasets[name].column("tokens") for name in scope.names)
    lists = [c.sql_name for c in columns if c and c.payload and c.sql_name in scope.types]
    return f"sample_id, {spelled(lists[0] if lists else 'tokens')}"


def _short(path: str) -> str:
    """From the working folder, if it lies there."""
    return path if paths.is_url(path) else path.removeprefix(os.getcwd() + os.sep)


def _for_shell(word: str) -> str:
    """In double quotes where those are safe, since SQL is full of single ones."""
    if "'" not in word or re.search("[$`!]", word):
        return shlex.quote(word)
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"'

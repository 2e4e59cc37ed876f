"""Decide which of an annotation's results stay, and so what a run is to compute, and why."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

from catalog.annotate.annotators import ANNOTATORS
from catalog.annotate.annotators.base import STATE, Annotator
from catalog.annotate.found import Found, Work
from catalog.annotate.identity import OPTIONS, Digests, changes, identity_of
from catalog.annotate.inputs import has_new_inputs
from catalog.db.records import Call, Made
from catalog.options import COLUMN
from catalog.query.recipe import DEFINED_BY, redo_command
from loaders import storage
from loaders.errors import ShardcatError, listed, raise_if_machine, unknown
from loaders.read.scan import Shard
from loaders.storage.atomic import unpublish
from loaders.storage.paths import is_url
from loaders.threads import ordered_map
from loaders.units import plural

REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Plan:
    made: Made
    call: Call
    """Both are as the catalog is to record them."""
    todo: list[Shard]
    is_resumed: bool
    """The version is the one that the catalog has."""
    drops_columns: bool
    """The first commit removes all values from SQL, though the version stays."""
    payload: dict[str, bool]
    replaced_for: list[str]
    """The changes for which the earlier results go."""
    why: str


def plan(run: Work, found: Found, announce: Callable[[Made], None]) -> Plan:
    """`announce` hears of the version as soon as it is chosen."""
    annotator, part, current = run.annotator, run.annotator.name, found.version
    before = found.dataset.settings.annotations.get(part, {})
    _check_columns(found, annotator)
    if current and not run.redo:
        _refuse_another_kind(run, before, current)
    annotator.bind(found.scope)
    digests, lost = _digests(run, found)
    changed = _changes(run, found, digests)
    # With no result to keep it starts afresh, so that old types do not widen the new ones.
    all_stale = all(shard.id in found.stale for shard in found.shards if part in shard.entries)
    has_rows = annotator.reuses_rows and before.get(DEFINED_BY, 1) == annotator.DEFINITION
    resumed = bool(current) and not (run.redo or changed or (all_stale and not has_rows))
    fresh = Made(_new_version(run, found, digests), digests, found.conditions)
    announce(made := Made(current, digests, found.conditions) if resumed else fresh)
    kept = _whole(run, found) - found.stale if resumed else set()
    lacking = len(found.shards) - len(kept)
    if lost and lacking:
        raise lost
    if resumed and lacking and not annotator.continues(before):
        if kept:
            redo = redo_command(run.db, run.name, part, found.call)
            raise ShardcatError(
                f"The annotation {part!r} of {run.name!r} was made by an earlier definition or "
                f"with other settings, so {plural(lacking, 'shard')} computed now would not match "
                f"the rest. Compute all of it again: `{redo}`."
            )
        resumed = False
        announce(made := fresh)
    own, payload = found.own_columns, dict(found.dataset.settings.payload)
    # After `build --index`, the stored results are indexed anew.
    reindexes = any(c.payload not in (None, payload.get(c.field, c.payload)) for c in own)
    if resumed and not all_stale:
        payload = {c.field: c.payload for c in own if c.payload is not None} | payload
    call = _record(annotator, found.call, before if resumed else None, lacking > 0)
    folder = found.folder(made.version).relative
    todo = [shard for shard in found.shards if reindexes or shard.id not in kept]
    only_state = current.partition(STATE)[0] == annotator.identity.partition(STATE)[0]
    only_state &= STATE in current and changed == [OPTIONS]
    return Plan(
        replace(made, folder=folder, definition=call.get(DEFINED_BY, 1)),
        call,
        todo,
        resumed,
        reindexes or all_stale,
        payload,
        [] if only_state else changed,
        _why(run, found, changed, [shard for shard in todo if shard.id not in kept]),
    )


def _digests(run: Work, found: Found) -> tuple[Digests, ShardcatError | None]:
    """A function or a model that is gone is an error only if something is to be computed."""
    try:
        return identity_of(run.annotator), None
    except ShardcatError as error:
        if run.redo or not run.annotator.was_called(found.version.rpartition("#")[0]):
            raise
        return found.made.digests if found.made else {}, error


def _changes(run: Work, found: Found, digests: Digests) -> list[str]:
    """Results from before there were digests are taken to be of the present code and model."""
    if not found.version or run.redo:
        return []
    if found.made is None:
        return [] if run.annotator.was_called(found.version.rpartition("#")[0]) else [OPTIONS]
    changed = changes(found.made.digests, digests)
    return [] if run.keep_results and OPTIONS not in changed else changed


def _new_version(run: Work, found: Found, digests: Digests) -> str:
    """The identity's text, then `#` and a mark that keeps its files apart from other versions'."""
    # Not random, so that a rerun finds the files of a run that was killed before any commit.
    # Those that other code or another definition made lie in another folder.
    last = found.dataset.settings.made.get(run.annotator.name)
    parts = found.version or (last and last.version), run.annotator.DEFINITION
    mark = uuid.uuid4().hex if run.redo else storage.digest(*parts, sorted(digests.items()))
    return f"{run.annotator.identity}#{mark}"


def _why(run: Work, found: Found, changed: list[str], lacking: list[Shard]) -> str:
    part = run.annotator.name
    if run.redo or not found.version:
        return "--redo" if run.redo else "it is new"
    if changed:
        return f"{listed(changed)} changed"
    had = [shard for shard in lacking if part in shard.entries]
    inputs = sum(has_new_inputs(shard, part) for shard in had)
    counts = {
        "no result in": len(lacking) - len(had),
        "new inputs in": inputs,
        "other rows chosen in": max(len(found.stale) - inputs, 0),
        "a damaged result in": sum(shard.id not in found.stale for shard in had),
    }
    causes = (f"{cause} {plural(count, 'shard')}" for cause, count in counts.items() if count)
    return ", ".join(causes) or "its results are only indexed anew"


def _record(annotator: Annotator, call: Call, before: Call | None, computes: bool) -> Call:
    """The call as the catalog is to keep it. Results that all stay keep their definition."""
    call = dict(annotator.recorded(call, before))
    call.pop(DEFINED_BY, None)
    definition = annotator.DEFINITION
    if before is not None and not computes:
        definition = before.get(DEFINED_BY, 1)
    return call if definition == 1 else call | {DEFINED_BY: definition}


def _refuse_another_kind(run: Work, before: Call, version: str) -> None:
    was = version.rpartition("#")[0]
    if before:
        is_same = _subject(before) == _subject(run.call)
    else:  # The first release recorded no calls.
        start = re.compile(r"function|join|.*?(?= by |$)", re.DOTALL)
        is_same = start.findall(was)[0] == start.findall(run.annotator.identity)[0]
    if not is_same:
        raise ShardcatError(
            f"{run.name!r} already has an annotation {run.annotator.name!r}, which is the "
            f"{was.partition(STATE)[0]}. Name the new one with --as, or replace it with --redo."
        )


def _subject(call: Call) -> tuple[str, object]:
    """The kind of annotation that a call asks for, and the column that it names."""
    for option in (kind.options()[0] for kind in ANNOTATORS):
        if option.keyword in call:
            return option.keyword, call[option.keyword] if option.kind is COLUMN else None
    return "dedup", call.get("on")


def _check_columns(found: Found, annotator: Annotator) -> None:
    dataset, shards = found.dataset, found.shards
    if annotator.name in dataset.settings.sidecars:
        raise ShardcatError(
            f"The dataset {dataset.name!r} already has a sidecar {annotator.name!r}. "
            "Name the annotation with --as."
        )
    names = ["sample_id", *(c.name for c in dataset.all_columns if c.part != annotator.name)]
    missing = [name for name in annotator.inputs or () if name not in names]
    if missing and shards and shards[0].dataset.unscanned:
        names = next(shards[0].batches(None, 256)).schema.names
    for name in missing:
        if name not in names:
            raise unknown("column", name, f"The dataset {dataset.name!r}", names)


def _whole(run: Work, found: Found) -> set[int]:
    """The ids of the shards that have a whole result."""
    threads = REQUESTS_AT_ONCE if is_url(found.root.path) else 0
    check = partial(_keep_result, part=run.annotator.name, removes=not run.dry_run)
    checks = ordered_map(check, found.shards, threads)
    return {shard.id for shard in compress(found.shards, list(checks))}


def _keep_result(shard: Shard, part: str, removes: bool) -> bool:
    """Whether the shard has a whole result. A damaged one is removed, to be computed again."""
    if (entry := shard.entries.get(part)) is None:
        return False
    try:
        entry.check_result()
    except ShardcatError as error:
        raise_if_machine(error, entry.file.path)
        with storage.reading(path := entry.file.path, "arrow"):
            if removes and storage.is_file(path):
                unpublish(path)
        return False
    return True

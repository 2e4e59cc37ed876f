"""Gather a report's facts and panels, and fill the template."""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from catalog.cards.reading import Rows
from catalog.cards.template import TEMPLATES
from catalog.cards.tokens import tokenizers_of
from catalog.db.connection import Connection
from catalog.db.locks import CatalogFile
from catalog.inspect.breakdown import breakdown
from catalog.inspect.listing import Listing, Workspace, datasets_of, facets_of, workspace
from catalog.inspect.show import manifest_facts
from catalog.query.to_manifest import query_to_manifest
from catalog.report import charts, gallery, measures, sections
from catalog.report.measures import Scale
from loaders.errors import ShardcatError, UsageError
from loaders.manifest.file import Manifest
from loaders.manifest.header import Origin
from loaders.storage.atomic import publish
from loaders.units import plural, show_size, whole_number

_MOST_PANELS = 6
_MOST_ORDERS = 3


def write_report(
    db: CatalogFile, manifest: Manifest | None, output: str, cards: int, seed: int | None
) -> None:
    """With no `seed`, the gallery has the manifest's first rows."""
    if seed is None and manifest is None:
        raise UsageError("--in-order follows a manifest's order. Give a manifest.")
    whole_number("--gallery", cards, 0)
    if not output.lower().endswith((".html", ".htm")):
        raise UsageError(f"-o is {output}. A report is a web page: end its name in .html.")
    with tempfile.TemporaryDirectory(prefix="shardcat-") as scratch:
        with workspace(db, required=manifest is None) as space:
            if manifest is None:
                page = _corpus_page(space) | {"title": db.path.name}
                manifest = _some_rows(space, Path(scratch, "gallery"), cards, seed or 0)
            else:
                page = _manifest_page(space, manifest) | {"title": os.path.basename(manifest.path)}
            rows = Rows(manifest, tokenizers_of(manifest, space.datasets, db) if cards else {})
        page |= {"cards": gallery.draw_cards(rows, cards, seed), "seed": seed}
    html = TEMPLATES.get_template("report/page.html").render(page)
    with publish(output, durable=False) as file:
        file.write_bytes(html.encode(errors="replace"))


def _corpus_page(space: Workspace) -> dict[str, Any]:
    connection = space.connection
    corpus = space.corpus(space.datasets) if space.datasets else None
    if corpus is None or not corpus.rows:
        raise ShardcatError("The catalog has no samples to report on. Run `catalog build`.")
    categories, scales = _profile_corpus(connection, corpus)
    totals = connection.sql("SELECT sum(shards), sum(bytes) FROM datasets")
    shards, size = totals.fetchall()[0]
    figures = [("Rows", charts.short(corpus.rows), plural(len(space.datasets), "dataset"))]
    if corpus.tokens:
        figures.append(("Tokens", charts.short(corpus.tokens), f"{corpus.tokens:,} in all"))
    figures.append(("Shards", f"{shards:,}", show_size(size)))
    panels = _panels(connection, [corpus], [*facets_of(), *categories], scales, "rows", False)
    return panels | {"figures": figures, "facts": None, "mixture": [], "mixture_unit": ""}


def _manifest_page(space: Workspace, manifest: Manifest) -> dict[str, Any]:
    connection, names, facets = space.connection, datasets_of(manifest), facets_of(manifest)
    carried = [name for name in manifest.carried if name not in manifest.header.refs]
    corpus = space.corpus(names) if set(names) <= set(space.datasets) else None
    categories, scales = _profile_corpus(connection, corpus) if corpus else ([], {})
    # Columns that the command names are the likeliest to have shaped the selection.
    told = manifest.header.origin.command + manifest.header.origin.sql
    numbers = sorted(
        (name for name in scales if name not in categories), key=lambda name: name not in told
    )[:_MOST_PANELS]
    categories = sorted(categories, key=lambda name: name not in told)[:_MOST_PANELS]
    chosen = space.listing("_chosen", manifest, [*facets, *carried, *categories, *numbers])
    own = [name for name in carried if not corpus or name not in corpus.columns]
    own_categories, own_scales = measures.profile(
        connection, chosen.table, chosen.rows, '"@position"', own
    )
    facts = manifest_facts(connection, manifest, chosen)
    mixture = facts["mixture"]
    panels = _panels(
        connection,
        [chosen, corpus] if corpus and corpus.rows else [chosen],
        [*facets, *own_categories, *categories],
        own_scales | {name: scales[name] for name in numbers},
        "tokens" if manifest.header.origin.report.get("unit") == "tokens" else "rows",
        ordered=True,
    )
    return panels | {
        "figures": _figures(facts, corpus),
        "facts": facts,
        "mixture": sections.mixture_panels(mixture) if mixture else [],
        "mixture_unit": mixture["unit"] if mixture else "",
    }


def _profile_corpus(connection: Connection, corpus: Listing) -> tuple[list[str], dict[str, Scale]]:
    return measures.profile(connection, corpus.table, corpus.rows, "draw_key", corpus.columns)


def _panels(
    connection: Connection,
    sides: list[Listing],
    facets: list[str],
    scales: dict[str, Scale],
    unit: str,
    ordered: bool,
) -> dict[str, Any]:
    """The first of `sides` is the subject. The second stands beside it where it has the column."""
    subject = sides[0]
    shares: list[sections.Panel] = []
    orders: list[sections.Panel] = []
    seen = []
    for column in dict.fromkeys(name for name in facets if name in subject.columns):
        having = [side for side in sides if column in side.columns]
        beside = having[1] if len(having) > 1 else None
        counts = breakdown(connection, column, subject, beside, sections.MOST_BARS)
        # `source` often repeats `dataset`, and `domain` the column that feeds it.
        if len(counts) < 2 or (counts in seen and column not in ("component", "stage")):
            continue
        seen.append(counts)
        shares.append(sections.share_panel(column, counts, having, unit))
        if (
            ordered
            and len(orders) < _MOST_ORDERS
            and sum(bool(count.rows[0]) for count in counts) > 1
        ):
            orders.append(sections.order_panel(connection, column, counts, subject, unit))
        if len(shares) == _MOST_PANELS:
            break
    distributions = [
        sections.distribution_panel(
            connection, column, scale, [side for side in sides if column in side.columns]
        )
        for column, scale in [each for each in scales.items() if each[0] not in facets][
            :_MOST_PANELS
        ]
        if column in subject.columns
    ]
    return {"unit": unit, "shares": shares, "orders": orders, "distributions": distributions}


def _figures(facts: dict[str, Any], corpus: Listing | None) -> list[tuple[str, str, str]]:
    """The headline numbers, each with a name and a remark."""
    figures = []
    for unit in ("rows", "tokens"):
        if amount := facts[unit]:
            whole = getattr(corpus, unit, None)
            remark = f"{amount / whole:.1%} of the corpus" if whole else f"{amount:,} in all"
            figures.append((unit.title(), charts.short(amount), remark))
    repeats, most = facts["rows"] - facts["samples"], facts["repeats"][-1]["copies"]
    copies = f"up to {most:,} copies" if repeats else "each sample once"
    read = statistics.median(shard["share"] for shard in facts["shard_use"])
    cache = "for one pass" if facts["cache_bytes"] else "read in place"
    return [
        *figures,
        ("Repeated rows", charts.short(repeats), copies),
        ("Shards", f"{facts['shards']:,}", f"median {read:.0%} read"),
        ("Cache needed", show_size(facts["cache_bytes"]), cache),
    ]


def _some_rows(space: Workspace, path: Path, count: int, seed: int) -> Manifest:
    """A manifest of rows drawn from the whole catalog, since only a manifest can be read."""
    draw = f"SELECT sample_id FROM samples ORDER BY uniform(draw_key, {seed}) LIMIT {count or 1}"
    sql = f"FROM ({draw})"
    return Manifest(
        query_to_manifest(
            space.connection, space.datasets, sql, path, Origin("", sql), to_train=False
        )
    )

"""The jobs, by the names that the page calls them. Children are forked with this imported."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from catalog.cards.template import TEMPLATES
from catalog.jobs.imports import without_pandas
from catalog.view import charts, rows, sample, save, search, step, tags
from catalog.view.scope import Selection
from catalog.view.session import Messages, Session
from loaders.media.pillow import prepare_pillow


def check(session: Session, ask: Selection) -> Messages:
    """Refuse at the start what would fail in every request."""
    yield from rows.overview(session, ask)
    if session.state:
        step.run_of(session)


JOBS: dict[str, Callable[[Session, Any], Messages]] = {
    "check": check,
    "overview": rows.overview,
    "rows": rows.rows,
    "charts": charts.charts,
    "counts": charts.counts,
    "search": search.search,
    "save": save.save,
    "sample": sample.sample,
    "file": sample.file,
    "tag": tags.set_tag,
    "step": step.step,
    "steps": step.steps,
}
"""The type of a job's second argument says what its request may hold."""

# Done here once, and not in every child.
without_pandas()
for _name in "pyarrow.dataset", "pyarrow.parquet", "catalog.annotate.outdated":
    import_module(_name)
TEMPLATES.get_template("cards/cards.html")
prepare_pillow()

"""Write a selection as a SQL script, from the steps in sql/select/."""

import re
from collections import Counter
from dataclasses import dataclass

from catalog.db.connection import Connection
from catalog.db.sqltext import is_numeric, literal, quoted, script
from catalog.select.request import Selection
from catalog.select.weights import Domain, read_shares
from loaders.errors import ShardcatError, listed, unknown

_NARROWINGS = 3
_QUICK_TO_SORT = 600_000
# The steps read the pool several times. That is no good if reading is slow or gives new values.
_READ_ONCE = re.compile(
    r"\b(random|\w*uuid\w*|nextval|over|select|regexp_\w+|md5|sha\d+|bucket)\b", re.I
)
_WINDOW = re.compile(r"\bover\b", re.I)
_QUANTILE = (
    "CASE WHEN abs(quantile_cont(score, {0}) - quantile_disc(score, {0})) "
    "BETWEEN 1e-15 * abs(quantile_disc(score, {0})) AND 1e308 "
    "THEN quantile_cont(score, {0}) ELSE quantile_disc(score, {0}) END"
)
_BUDGETS = {
    "keep": "least(wanted, available)",
    "error": "CASE WHEN wanted > available THEN error('A domain is short.') ELSE wanted END",
    "repeat": "wanted",
    "redistribute": "CASE WHEN NOT any_short THEN wanted "
    "WHEN share > 0 THEN _round_half_even(least(level * share, available)) END",
}


@dataclass(frozen=True)
class Script:
    """`measure` makes the table _budgets, `pick` the view _picked, and `result` lists its rows."""

    measure: str
    pick: str
    result: str
    per: list[str]


def make_script(connection: Connection, request: Selection, source: str, for_shell: bool) -> Script:
    """`source` is a table or view with the columns of `samples`."""
    columns = {name.lower(): name for name in connection.sql(f"FROM {source}").columns}
    per = list(request.per) or ([] if request.weights is None else ["domain"])
    terms = [_term(item, columns, "--per") for item in per] or ["0"]
    names = [f"k{at}" for at in range(len(terms))]
    spelled = {
        "keys": ", ".join(names),
        "domain_keys": ", ".join(f"d.{name}" for name in names),
        "either_keys": ", ".join(f"coalesce(r.{name}, d.{name})" for name in names),
        "named_keys": ", ".join(f"coalesce(r.{name}, d.{name}) AS {name}" for name in names),
        "same_keys": " AND ".join(f"r.{name} IS NOT DISTINCT FROM d.{name}" for name in names),
        "seed": str(request.seed),
    }
    carried = _carried(request, columns)
    score = _score(connection, request, source, columns)
    where = _where(request)
    read_once = _READ_ONCE.search(" ".join([score, request.where or "", *terms]))
    steps = [
        script(
            "select/1_pool",
            storage="TABLE" if read_once else "VIEW",
            source=source,
            where=where,
            keys=", ".join(f"{term} AS {name}" for term, name in zip(terms, names, strict=True)),
            size="1::BIGINT" if request.tokens is None else "CASE WHEN tokens >= 0 THEN tokens END",
            score=score,
            extras="".join(f", {quoted(name)} AS c{at}" for at, name in enumerate(carried)),
        )
    ]
    ranked = "_pool"
    for name, statistic, new_score, test in _rescorings(request):
        parts = {"statistic": statistic, "score": new_score, "quantile_test": test}
        steps.append(script("select/2_rescore", name=name, input=ranked, **parts, **spelled))
        ranked = name
    final = _final_score(
        connection, request, f"SELECT {score} AS score FROM {source} WHERE {where}"
    )
    steps.append(script("select/3_histogram", input=ranked, score=final, **spelled))
    shortfall, wanted = request.shortfall, f"_round_half_even({request.total} * share)"
    if request.max_per:
        shortfall, wanted = "keep", f"least({request.total}, available)"
    elif shortfall == "error" and not for_shell:
        shortfall = "keep"  # The caller raises the error, and can name the domains.
    amounts = {"total": request.total, "wanted": wanted, "budget": _BUDGETS[shortfall]}
    shares = _shares(connection, request, source, per, terms)
    steps.append(script("select/4_budgets", shares=shares, **amounts, **spelled))
    pick = [script("select/5_edges", **spelled)]
    for at in range(_NARROWINGS):
        tables = {"before": f"_edges_{at}", "after": f"_edges_{at + 1}"}
        pick.append(script("select/6_narrow", most=_QUICK_TO_SORT, **tables, **spelled))
    extras = "".join(f", r.c{at}" for at in range(len(carried)))
    pick.append(
        script(
            "select/7_pick",
            edges=f"_edges_{_NARROWINGS}",
            extras=extras,
            size=request.size,
            **spelled,
        )
    )
    counted = connection.sql(f"SELECT 1 FROM {source} WHERE tokens IS NOT NULL AND {where} LIMIT 1")
    shown = ["sample_id", *(["tokens"] if request.tokens or counted.fetchall() else [])]
    shown += [f"c{at} AS {quoted(name)}" for at, name in enumerate(carried)]
    rows = "_picked"
    if shortfall == "repeat":
        rows = "(SELECT *, unnest(range(copies)) AS _pass FROM _picked) ORDER BY _pass"
    return Script(
        "\n".join(steps), "\n".join(pick), f"SELECT {', '.join(shown)} FROM {rows};\n", per
    )


def _term(item: str, columns: dict[str, str], flag: str) -> str:
    """A column's name, however odd, or else an expression."""
    if item.lower() in columns:
        return quoted(columns[item.lower()])
    if item.isidentifier():
        raise unknown("column", item, f"For {flag}, the catalog", columns.values())
    return f"({item}\n)"


def _carried(request: Selection, columns: dict[str, str]) -> list[str]:
    names = [*request.carry, *(spec.partition("=")[0] for spec in request.ref)]
    for name in names:
        if name.lower() not in columns:
            raise unknown("indexed column", name, "For --carry, the catalog", columns.values())
    own = dict.fromkeys(columns[name.lower()] for name in names)
    return [name for name in own if name not in ("sample_id", "tokens")]


def _where(request: Selection) -> str:
    conditions = [f"({request.where}\n)"] if request.where else []
    if request.hold_out_shards:
        conditions.append(f"shard_id NOT IN ({held_out_query(request)})")
    return " AND ".join(conditions) or "true"


def held_out_query(request: Selection) -> str:
    rank = "row_number() OVER (PARTITION BY dataset_id ORDER BY shard_index DESC)"
    return f"SELECT shard_id FROM _index.shards QUALIFY {rank} <= {request.hold_out_shards}"


def _score(connection: Connection, request: Selection, source: str, columns: dict[str, str]) -> str:
    if request.by is None:
        return "0"
    by = (
        quoted(columns[request.by.lower()])
        if request.by.lower() in columns
        else f"({request.by}\n)"
    )
    kind = str(connection.sql(f"SELECT {by} FROM {source}").types[0])
    is_number = is_numeric(kind) or kind == "BOOLEAN"
    arithmetic = request.from_median or request.sample
    if not is_number and arithmetic:
        raise ShardcatError(f"--by gives {kind}, but --from-median and --sample need a number.")
    too_fine = f"SELECT 1 FROM {source} WHERE {by} NOT BETWEEN -{2**53} AND {2**53}"
    may_round = kind.endswith(("BIGINT", "HUGEINT")) and not arithmetic and not _WINDOW.search(by)
    if not is_number or (
        may_round and connection.sql(f"{too_fine} AND {_where(request)} LIMIT 1").fetchall()
    ):
        # Text, dates and huge integers have an order that a DOUBLE can hold only as a rank.
        by = f"CASE WHEN {by} IS NOT NULL THEN dense_rank() OVER (ORDER BY {by}) END"
    return f"-({by}::DOUBLE)" if request.lowest and not request.from_median else by


def _rescorings(request: Selection) -> list[tuple[str, str, str, str]]:
    """For each step by domain: its name, statistic, new score, and which rows stay."""
    steps = []
    if request.from_median:
        distance = f"{'-' if request.lowest else ''}abs(r.score - d.stat)"
        steps.append(("_from_median", "median(score)", distance, "true"))
    if request.min_quantile is not None:
        # Interpolating between equal scores can round past them, which would drop them all.
        threshold = _QUANTILE.format(f"{float(request.min_quantile)!r}::DOUBLE")
        stays = "coalesce(r.score >= d.stat, true) OR r.size IS NULL"
        steps.append(("_above_quantile", threshold, "r.score", stays))
    if request.normalize and request.sample:
        # The mean shifts a whole domain alike. Rounding drops the digits that threads disagree on.
        spread = "printf('%.6e', stddev_pop(score) FILTER (abs(score) < 1e150))::DOUBLE"
        scaled = "CASE WHEN d.stat > 0 THEN r.score / d.stat WHEN isinf(r.score) THEN r.score "
        scaled += "ELSE 0 * r.score END"
        steps.append(("_normalized", spread, scaled, "true"))
    return steps


def _final_score(connection: Connection, request: Selection, scores: str) -> str:
    """The score that ranks rows. `scores` is a query of the pool's own."""
    if request.sample:
        return f"score / '{float(request.temperature)!r}'::DOUBLE + _noise(draw_key)"
    # Equal scores would share a band. Where it is exact, their tie-break becomes the fraction.
    fraction = "_tie(draw_key) / 4294967296"
    if request.by is None:
        return f"-{fraction}"
    if request.from_median or _READ_ONCE.search(scores.removeprefix("SELECT")):
        return "score"
    numbers = f"(SELECT score::DOUBLE AS score FROM ({scores}))"
    fine = f"FROM {numbers} WHERE NOT isnan(score) AND (score != floor(score) OR abs(score) > 1e6)"
    if not connection.sql(f"{fine} LIMIT 1").fetchall():
        return f"score - {fraction}"
    other = f"FROM {numbers} WHERE score != (FROM {numbers} WHERE score IS NOT NULL LIMIT 1)"
    if not connection.sql(f"{other} LIMIT 1").fetchall():
        return f"CASE WHEN score IS NOT NULL THEN -{fraction} END"
    return "score"


def _shares(
    connection: Connection, request: Selection, source: str, per: list[str], terms: list[str]
) -> str:
    """A query of each domain's keys and share."""
    keys = ", ".join(f"k{at}" for at in range(len(terms)))
    if request.weights is None:
        natural = (
            "coalesce(available / nullif(sum(available) OVER (), 0), 0)" if per else "1::DOUBLE"
        )
        return f"SELECT {keys}, {natural} AS share FROM _supply"
    kinds = [str(kind) for kind in connection.sql(f"SELECT {', '.join(terms)} FROM {source}").types]
    shares = read_shares(request.weights, per)
    rows = [f"({', '.join(_values(domain, per, kinds))}, '{share!r}')" for domain, share in shares]
    casts = ", ".join(f"k{at}::{kind} AS k{at}" for at, kind in enumerate(kinds))
    values = ",\n        ".join(rows)
    table = f"(VALUES\n        {values}\n    ) t({keys}, share)"
    query = f"SELECT {casts}, share::DOUBLE AS share FROM {table}"
    typed = Counter(connection.sql(f"SELECT {keys} FROM ({query})").fetchall())
    if repeated := [list(domain) for domain, count in typed.items() if count > 1]:
        raise ShardcatError(f"The weights list {listed(repeated)} more than once. Keep one each.")
    return query


def _values(domain: Domain, per: list[str], kinds: list[str]) -> list[str]:
    for value, name, kind in zip(domain, per, kinds, strict=True):
        # DuckDB would round 1.5 to the domain 2.
        whole = kind.endswith(("INT", "INTEGER"))
        if whole and value is not None and not re.fullmatch(r"-?\d+(\.0*)?", value):
            raise ShardcatError(
                f"The weights name {value!r} for {name}, which holds whole numbers. "
                "Check them, and the order of --per."
            )
    return ["NULL" if value is None else literal(value) for value in domain]

"""`select` chooses what a plain sort in numpy chooses, and its draws follow their laws."""

import hashlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from catalog import Catalog
from catalog.select import script
from catalog.select.request import SHORTFALLS
from loaders.manifest.file import Manifest
from tests.support import chi_squared, column, write_arrow

ROWS, SHARDS = 3000, 4
DOMAINS = ["a", "b", "c", "rare", None]


def make_columns():
    rng = np.random.default_rng(0)
    normal, spot = rng.normal(size=ROWS), rng.random(ROWS)
    return {
        "n": np.arange(ROWS),
        "domain": rng.choice(np.array(DOMAINS), ROWS, p=[0.45, 0.3, 0.14, 0.01, 0.1]),
        "side": rng.integers(0, 2, ROWS),
        "tokens": pa.array(rng.integers(0, 12, ROWS) ** 2, mask=rng.random(ROWS) < 0.03),
        "normal": normal,
        "skewed": np.exp(normal * 12),
        "negative": -np.exp(normal * 12),
        "constant": np.full(ROWS, 0.1),
        "whole": rng.integers(0, 4, ROWS),
        "steps": rng.integers(0, 3, ROWS) / 3,
        "infinite": np.select([spot < 0.15, spot > 0.85], [-np.inf, np.inf], normal),
        "holes": pa.array(np.where(spot < 0.1, np.nan, normal), mask=spot > 0.9),
        "crowded": np.where(spot < 0.02, normal * 1e200, 1 + normal * 1e-12),
    }


TABLE = pa.table(make_columns())
SCORES = TABLE.schema.names[4:]
DATA = {name: TABLE[name].to_numpy() for name in TABLE.schema.names}


def write_shards(folder, numbers=range(SHARDS)):
    size = ROWS // SHARDS
    for at in numbers:
        write_arrow(folder / f"s{at}.arrow", TABLE.slice(at * size, size))


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    write_shards(folder / "data")
    cat = Catalog(folder / "catalog.duckdb")
    cat.build(folder / "data")
    return cat


@pytest.fixture(scope="module")
def backwards(tmp_path_factory):
    """The same shards as `scored` has, with the later ones added first."""
    folder = tmp_path_factory.mktemp("backwards")
    cat = Catalog(folder / "catalog.duckdb")
    for numbers in ((2, 3), (0, 1)):
        write_shards(folder / "data", numbers)
        cat.build(folder / "data")
    return cat


@pytest.fixture(scope="module")
def draw_keys(scored):
    return np.array(column(scored, "SELECT draw_key FROM samples ORDER BY n"), np.uint64)


def chosen(cat, **options):
    report = cat.select("out.manifest", carry="n", **options)
    return Manifest(report).table()["n"].to_numpy(), report


def scatter(half, seed, label):
    odd = int(hashlib.md5(f"{label}:{seed}".encode()).hexdigest()[:8], 16) >> 1 | 1
    return (half % 2**32) * np.uint64(odd) % 2**32


def ranking_keys(score, noise, options):
    """One domain's keys, highest first. NaN for rows under the quantile."""
    if options.get("from_median"):
        score = np.abs(score - np.median(score))
    if options.get("lowest"):
        score = -score
    if (q := options.get("min_quantile")) is not None:
        # No row lies between an interpolated quantile and the next score up.
        score = np.where(score >= np.quantile(score, q, method="higher"), score, np.nan)
    if options.get("normalize"):
        usual = score[np.abs(score) < 1e150]
        spread = float(f"{usual.std():.6e}") if len(set(usual)) > 1 else 0
        score = score / spread if spread else np.where(np.isfinite(score), 0, score)
    return score / options["temperature"] + noise if options.get("sample") else score


def plain_budgets(available, total, shares, shortfall):
    wanted = {key: round(total * share) for key, share in shares.items()}
    if shortfall == "repeat" or all(wanted[key] <= available[key] for key in shares):
        return wanted
    if shortfall != "redistribute":
        return {key: min(wanted[key], available[key]) for key in shares}
    budgets, rest = {}, {key: share for key, share in shares.items() if share}
    while rest:
        level = (total - sum(budgets.values())) / sum(rest.values())
        if not (dry := [key for key in rest if level * rest[key] > available[key]]):
            break
        budgets |= {key: available[key] for key in dry}
        rest = {key: share for key, share in rest.items() if key not in dry}
    return budgets | {key: round(level * share) for key, share in rest.items()}


def plain_select(draw_keys, options):
    """The chosen values of `n`, in the manifest's order."""
    seed = options.get("seed", 0)
    tie = scatter(draw_keys >> 32, seed, "select.tie")
    noise = -np.log(np.log(2**32 / (scatter(draw_keys, seed, "select.noise") + 0.5)))
    size = DATA["tokens"] if "tokens" in options else np.ones(ROWS)
    score = DATA[options["by"]].astype(float) if "by" in options else np.zeros(ROWS)
    usable = ~np.isnan(size) & ~np.isnan(score)
    usable &= DATA["n"] < ROWS - options.get("hold_out_shards", 0) * ROWS // SHARDS
    usable &= DATA["n"] % 3 > 0 if "where" in options else True
    groups = {}
    for n in np.flatnonzero(usable):
        groups.setdefault(tuple(DATA[name][n] for name in options.get("per", ())), []).append(n)
    for domain, rows in groups.items():
        keys = ranking_keys(score[rows], noise[rows], options)
        order = np.lexsort((tie[rows], -keys))
        groups[domain] = np.array(rows)[order[~np.isnan(keys[order])]]
    available = Counter({domain: int(size[rows].sum()) for domain, rows in groups.items()})
    if "max_per" in options:
        budgets = {domain: min(have, options["max_per"]) for domain, have in available.items()}
    else:
        weights = options.get("weights", available)
        shares = {domain: weight / sum(weights.values()) for domain, weight in weights.items()}
        total = options.get("tokens") or options["rows"]
        budgets = plain_budgets(available, total, shares, options.get("shortfall", "redistribute"))
    copies = np.zeros(ROWS, int)
    for domain, budget in budgets.items():
        if available[domain]:
            rows, (passes, rest) = groups[domain], divmod(budget, available[domain])
            copies[rows] = passes + (np.cumsum(size[rows]) - size[rows] < rest)
    return [n for at in range(copies.max()) for n in np.flatnonzero(copies > at).tolist()]


def random_options(case):
    rng = np.random.default_rng(case)
    options = {"seed": int(rng.integers(1000))}
    if by := [*SCORES, None][case % (len(SCORES) + 1)]:
        options |= {"by": by, "lowest": rng.random() < 0.4, "from_median": rng.random() < 0.25}
        if rng.random() < 0.3:
            options["min_quantile"] = float(rng.choice([0, 0.1, 0.5, 0.77, 1]))
        if rng.random() < 0.3:
            temperature, normalize = float(rng.choice([0.1, 1, 5])), rng.random() < 0.5
            options |= {"sample": True, "temperature": temperature, "normalize": normalize}
    options["per"] = per = [[], ["domain"], ["domain", "side"]][rng.integers(3)]
    if rng.random() < 0.25:
        options["where"] = "n % 3 > 0"
    if rng.random() < 0.25:
        options["hold_out_shards"] = int(rng.integers(1, 3))
    if per and rng.random() < 0.15:
        return options | {"max_per": int(rng.integers(1, 300))}
    share = rng.choice([0.02, 0.2, 0.5, 1.3], p=[0.2, 0.4, 0.3, 0.1])
    options |= (
        {"tokens": int(share * 120_000)} if rng.random() < 0.6 else {"rows": int(share * ROWS)}
    )
    if per and rng.random() < 0.7:
        domains = [(d, side)[: len(per)] for d in [*DOMAINS, "absent"] for side in (0, 1)]
        weights = {domain: rng.random() * (rng.random() < 0.9) for domain in domains}
        options["weights"] = {d: w for d, w in weights.items() if rng.random() < 0.9}
    return options | {"shortfall": SHORTFALLS[case % 3]}


@pytest.mark.parametrize("case", range(20))
def test_rows_are_those_of_a_plain_sort(scored, draw_keys, monkeypatch, case):
    options = random_options(case)
    if case // 10 % 2:
        monkeypatch.setattr(script, "_QUICK_TO_SORT", 0)

    rows, report = chosen(scored, **options)

    assert rows.tolist() == plain_select(draw_keys, options), options
    assert report.delivered == (DATA["tokens"][rows].sum() if "tokens" in options else len(rows))
    assert sum(domain.distinct_rows for domain in report.domains) == len(set(rows))


@pytest.mark.parametrize(
    ("by", "rows", "lowest"),
    [
        ("steps", 1500, False),
        ("crowded", 1000, False),
        ("crowded", 1000, True),
        ("infinite", 200, False),
        ("infinite", 2800, False),
        ("skewed", 2900, False),
        ("negative", 100, False),
    ],
)
def test_narrowing_a_crowded_edge_keeps_the_rows(scored, draw_keys, monkeypatch, by, rows, lowest):
    monkeypatch.setattr(script, "_QUICK_TO_SORT", 0)
    options = {"by": by, "rows": rows, "lowest": lowest}
    assert chosen(scored, **options)[0].tolist() == plain_select(draw_keys, options)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Enough rows for DuckDB to share them between threads."""
    folder = tmp_path_factory.mktemp("many")
    write_arrow(folder / "data" / "s.arrow", {"n": np.arange(250_000)})
    cat = Catalog(folder / "catalog.duckdb")
    cat.build(folder / "data")
    return cat


@pytest.mark.parametrize(("temperature", "normalize"), [(0.7, False), (3, False), (1, True)])
def test_sampling_follows_the_softmax(many, temperature, normalize):
    """Each group of five rows is one draw from the scores 0 to 4."""
    options = {"by": "n % 5", "sample": True, "temperature": temperature, "normalize": normalize}
    rows, _ = chosen(many, max_per=1, per="n // 5", where="n < 40000", seed=3, **options)
    scores = np.arange(5) / (np.arange(5).std() if normalize else 1)
    assert chi_squared(np.bincount(rows % 5), np.exp(scores / temperature)) < 18.5  # p = 0.001


def test_random_choice_is_uniform_and_independent_of_other_draws(many):
    rows, _ = chosen(many, rows=10_000, seed=7)
    assert chi_squared(np.bincount(rows // 25_000)) < 27.9  # p = 0.001

    draws = np.array(column(many, "SELECT uniform(draw_key, 7) FROM samples ORDER BY n"))
    assert chi_squared(np.bincount((draws[rows] * 10).astype(int))) < 27.9
    others, _ = chosen(many, rows=10_000, seed=8)
    assert len(np.intersect1d(rows, others)) == pytest.approx(400, abs=70)


@pytest.mark.parametrize(
    ("options", "golden"),
    [
        ({"rows": 3}, [37, 757, 2533]),
        ({"tokens": 200, "by": "whole", "per": "side"}, [37, 389, 757, 2175]),
        (
            {"rows": 2, "by": "normal", "sample": True, "normalize": True, "per": "side"},
            [469, 2986],
        ),
    ],
)
def test_rows_depend_on_neither_threads_nor_build_order(
    scored, backwards, monkeypatch, options, golden
):
    fingerprints = set()
    for cat, threads in ((scored, "1"), (scored, "2"), (backwards, "2")):
        monkeypatch.setenv("SHARDCAT_THREADS", threads)
        rows, report = chosen(cat, seed=5, **options)
        assert rows.tolist() == golden
        fingerprints.add(report.fingerprint)
    assert len(fingerprints) == 1


def test_threads_that_share_the_rows_agree(many, monkeypatch):
    options = {"by": "sin(n)", "sample": True, "normalize": True, "min_quantile": 0.3}
    fingerprints = set()
    for threads in "12":
        monkeypatch.setenv("SHARDCAT_THREADS", threads)
        fingerprints.add(chosen(many, rows=9000, per="n % 7", **options)[1].fingerprint)
    assert len(fingerprints) == 1

"""A program written against release 33fc74e, with nothing but its public interface.

Every step works in the current folder. `run(*words)` is the `catalog` command, and gives its exit
status and its standard output.
"""

import base64
import bz2
import gzip
import io
import json
import lzma
import os
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
import torch
from PIL import Image
from torch.utils.data import DataLoader

import catalog
import loaders
from catalog import Catalog
from loaders import (
    BatchSampler,
    Blocks,
    ByLength,
    GroupBy,
    Loader,
    ManifestDataset,
    Pack,
    Pick,
    Shards,
    TrimPadding,
)

# Each dataset lies in the folder of its name. These are the options of its build.
DATASETS = {
    "docs": {"sidecar": {"quality": "quality", "tag": "tags"}, "domain": "topic"},
    "padded": {"tokens": "size", "payload": ["ids"], "index": "mask"},
    "pairs": {},
    "pictures": {"key_split": "first"},
    "dotted": {"key_split": "last"},
    "cells": {"columns": ["name", "blob", "caption"], "base64": "blob"},
    "sheet": {"format": "csv"},
    "tensors": {},
    "grids": {},
    "windows": {"window": 4},
    "raw": {"dtype": "uint16", "window": "3"},
    "photos": {},
    "loose": {"sidecar": {"tokens": "loose_counts"}, "sidecars_only": True},
    "closed": {"sidecar": {"grade": "closed_grades"}, "sidecars_only": True},
}

# The command that makes each manifest, less its -o. Later ones read earlier ones.
MANIFESTS = {name: f"query 'SELECT sample_id FROM by_dataset.{name}'" for name in DATASETS} | {
    "docs": "query 'SELECT sample_id, tokens, topic FROM by_dataset.docs'",
    "linked": "query 'SELECT sample_id, answer, negatives FROM by_dataset.pairs'"
    " --ref answer=docs.n --ref negatives=windows.dataset_row",
    "best": "select --from docs --tokens 16 --by quality --per domain --weights weights.json"
    " --shortfall repeat --carry quality",
    "drawn": "select --from windows --rows 4 --seed 3 --hold-out-shards 1",
    "mixed": "mix docs.manifest=2 raw.manifest=1 dotted.manifest=1 --size 12 --seed 1",
    "staged": "query 'SELECT * EXCLUDE (topic), (rowid >= 4)::INT AS stage FROM m ORDER BY rowid'"
    " --with m=mixed.manifest",
}

# Each training run has a manifest, the options of its dataset and those of its loader.
RUNS = {name: (name, {}, {"shuffle": True}) for name in MANIFESTS} | {
    "in_order": ("windows", {}, {}),
    "shards": ("raw", {}, {"shuffle": Shards()}),
    "blocks": ("windows", {}, {"shuffle": Blocks(2, window=2)}),
    "grouped": ("docs", {"columns": ["n"]}, {"shuffle": True, "batching": GroupBy("topic")}),
    "group_by_group": (
        "mixed",
        {"columns": ["dataset", "shard", "source"]},
        {"batching": GroupBy("component", interleave=False), "drop_last": True},
    ),
    "by_length": (
        "docs",
        {"columns": ["n"]},
        {"shuffle": True, "batching": ByLength(window=2, column="tokens")},
    ),
    "packed": ("docs", {}, {"shuffle": True, "batching": Pack("input_ids", 4, pad_id=9)}),
    "trimmed": ("padded", {}, {"shuffle": True, "collate_fn": TrimPadding(0, {"ids": ["mask"]})}),
    "picked": (
        "linked",
        {"columns": ["answer.n", "negatives"], "refs": {"negatives": Pick(2, random=True)}},
        {"shuffle": True},
    ),
    "first_picks": ("linked", {"columns": ["negatives"], "refs": {"negatives": Pick(1)}}, {}),
    "second_rank": ("sheet", {}, {"shuffle": True, "rank": 1, "world_size": 2}),
    "pil": ("photos", {"images": "pil", "columns": ["image"]}, {}),
}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def saved(save, *arguments):
    buffer = io.BytesIO()
    save(buffer, *arguments)
    return buffer.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def npy(values, dtype):
    return saved(np.save, np.asarray(values, dtype))


def png(n):
    pixels = np.arange(n, n + 6, dtype=np.uint8).reshape(1, 2, 3)
    return saved(Image.fromarray(pixels).save, "PNG")


def parquet(rows):
    return saved(lambda file: pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=3))


def arrow(file, new, table):
    with new(file, table.schema) as writer:
        writer.write_table(table, 2)


def tar(file, members):
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def write_shards():
    for shard in range(2):
        four, three = range(4 * shard, 4 * shard + 4), range(3 * shard, 3 * shard + 3)

        docs = [
            {"n": n, "topic": "ab"[n % 3 == 0], "text": " ".join(["tide"] * (1 + n % 4))}
            | {"input_ids": list(range(10 * n, 10 * n + 1 + n % 4)), "meta": {"year": 2000 + n}}
            for n in four
        ]
        write(f"docs/d{shard}.parquet", parquet(docs))
        write(f"quality/d{shard}.npy", npy([n * 3 % 8 / 8 for n in four], "float32"))
        write(f"tags/d{shard}.jsonl", jsonl({"odd": n % 2 == 1, "word": f"w{n}"} for n in four))

        masks = [[int(at <= n % 3) for at in range(5)] for n in three]
        padded = {
            "ids": pa.array([[7 * bit for bit in mask] for mask in masks], pa.list_(pa.int32(), 5)),
            "mask": pa.array(masks, pa.list_(pa.int8())),
            "size": [sum(mask) for mask in masks],
        }
        new = pa.ipc.new_stream if shard else pa.ipc.new_file
        write(f"padded/a{shard}.arrow", saved(arrow, new, pa.table(padded)))

        dotted = {f"v1.{n}.txt": b"take %d" % n for n in three}
        content = saved(tar, dotted)
        name = f"dotted/t{shard}.tar" + ".gz" * shard
        write(name, gzip.compress(content, mtime=0) if shard else content)

        cells = (f"c{n}\t{base64.b64encode(bytes([n, 255])).decode()}\tcell {n}\n" for n in three)
        write(f"cells/c{shard}.tsv", "".join(cells))

        tensors = {
            "x": torch.tensor([[n, n / 2] for n in three], dtype=torch.float16),
            "y": {"label": torch.tensor(list(three), dtype=torch.int16)},
        }
        write(f"tensors/t{shard}.pt", saved(lambda file, t=tensors: torch.save(t, file)))
        write(f"grids/g{shard}.npy", npy([[[n, 1], [2, -n]] for n in three], "float64"))
        write(f"windows/w{shard}.npy", npy(range(100 * shard, 100 * shard + 17), "int32"))
        write(f"raw/r{shard}.bin", np.arange(60000 + shard * 9, 60009 + shard * 9, dtype="<u2"))

        own = [{"title": f"t{n}", "by": {"id": n}} if shard else {"votes": n} for n in three]
        write(f"loose/l{shard}.jsonl", jsonl({"body": "same"} | row for row in own))
        write(f"loose_counts/l{shard}.npy", npy([n + 1 for n in three], "int64"))
        write(f"closed/c{shard}.parquet", parquet([{"k": n, "v": [n, n / 4]} for n in three]))
        write(f"closed_grades/c{shard}.npy", npy(three, "uint8"))

    packers = {
        "": bytes,
        ".gz": lambda content: gzip.compress(content, mtime=0),
        ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
        ".bz2": bz2.compress,
        ".xz": lzma.compress,
    }
    for n, (suffix, pack) in enumerate(packers.items()):
        pair = {"question": f"why é {n}", "answer": 7 - n, "negatives": [n, n + 3, n + 1]}
        pair |= {"source": "forum", "asked": {"by": f"u{n}"} | ({"votes": n} if n % 2 else {})}
        write(f"pairs/p{n}.jsonl{suffix}", pack(jsonl([pair] * (1 if n else 2))))

    members = {}
    for n in range(4):
        members |= {f"p{n}.png": png(n), f"p{n}.cls": b"%d" % n, f"p{n}.alt.txt": b"alt"}
        members |= {f"p{n}.json": jsonl([{"likes": n}]), f"p{n}.npy": npy([n, 1], "int16")}
        write(f"photos/{('cat', 'dog')[n // 2]}/{n}.png", png(10 * n))
    write("pictures/p.tar", saved(tar, members))
    captions = [{"file_name": f"{('cat', 'dog')[n // 2]}/{n}.png", "stars": n} for n in range(4)]
    write("photos/metadata.jsonl", jsonl(captions))

    lines = (f'{n},{n / 4},00{n},{"true" if n % 2 else "false"},"a, {n}"\n' for n in range(9))
    write("sheet/s.csv", "id,price,code,sold,note\n" + "".join(lines))

    write("weights.json", json.dumps({"a": 1, "b": 3}))
    write("owners.csv", "id,owner\n1,ann\n4,bo\n")
    model = {"type": "WordLevel", "vocab": {"?": 0, "tide": 1}, "unk_token": "?"}
    write("tokenizer.json", json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}}))


def characters(batch):
    return {"characters": [len(text) for text in batch["text"].to_pylist()]}


def voters(batch):
    return {"voter": [asked["by"] for asked in batch["asked"].to_pylist()]}


class Scale:
    """Reads the annotation `characters`, which makes a chain of two."""

    def __init__(self, factor, unit):
        self.factor, self.unit = factor, unit

    def __call__(self, batch):
        return np.asarray(batch["characters"].to_pylist(), np.float32) * self.factor


class Ends:
    def __call__(self, batch):
        return {"ends": np.array([[row[0], row[-1]] for row in batch["tokens"].to_pylist()])}


def attributes(report, names):
    return {name: getattr(report, name) for name in names.split()}


def succeed(run, line):
    status, output = run(*shlex.split(line))
    assert status == 0, f"catalog {line} exited with {status}"
    return output


def build():
    reports = (Catalog().build(name, name=name, **options) for name, options in DATASETS.items())
    return [
        attributes(r, "dataset shards rows tokens scanned removed missing bad") for r in reports
    ]


def annotate():
    cat = Catalog()
    reports = [
        cat.annotate("docs", count_tokens="text", tokenizer="tokenizer.json"),
        cat.annotate("docs", function=f"{__name__}:characters"),
        cat.annotate("docs", function=Scale(0.5, "half"), as_="scaled", batch_size=3),
        cat.annotate("pairs", hash="question"),
        cat.annotate("pairs", function=voters),
        cat.annotate("pictures", image_info="png"),
        cat.annotate("sheet", join="owners.csv", on="id"),
        cat.annotate("windows", function=Ends),
    ]
    return [attributes(report, "dataset columns annotated already") for report in reports]


def make_manifests(run):
    for name, line in MANIFESTS.items():
        succeed(run, f"{line} -o {name}.manifest")


def plain(value):
    """A batch as JSON, with the types and shapes that JSON would lose."""
    if isinstance(value, torch.Tensor):
        return [f"{value.dtype}{list(value.shape)}", value.flatten().tolist()]
    if isinstance(value, Image.Image):
        return [f"{value.mode}{list(value.size)}", value.tobytes().hex()]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


def loader_of(name, folder="."):
    manifest, reading, options = RUNS[name]
    dataset = ManifestDataset(f"{folder}/{manifest}.manifest", **{"images": "tensor"} | reading)
    return Loader(dataset, 2, seed=5, **options)


def read(name):
    """A manifest's batches, in its own order."""
    dataset = ManifestDataset(f"{name}.manifest", images="tensor")
    return plain(list(Loader(dataset, 4)))


def interrupt(name):
    """A run's state after one batch of epoch 1, and the batches that the epoch has left."""
    loader = loader_of(name)
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches)
    return loader.state_dict(), plain(list(batches))


def resume(name, state, folder="."):
    loader = loader_of(name, folder)
    loader.load_state_dict(state)
    return plain(list(loader))


def export(manifest="windows.manifest", folder="exported"):
    """How many files were written and how many were there, and the rows of all."""
    report = Catalog().export(manifest, folder, as_="parquet", shard_rows=2)
    files = sorted(Path(report.folder).glob("*.parquet"))
    rows = {file.name: pq.read_table(file).to_pylist() for file in files}
    return attributes(report, "written already") | {"rows": rows}


def views():
    """What SQL sees, less the paths, and the sizes, which depend on who wrote the shards."""
    queries = {name: f"FROM by_dataset.{name} ORDER BY dataset_row LIMIT 2" for name in DATASETS}
    queries |= {
        "samples": "SELECT dataset, source, domain, count(*) AS n_rows, sum(tokens)::INT AS total,"
        " max(n) AS most FROM samples GROUP BY ALL ORDER BY ALL",
        "datasets": "SELECT * REPLACE (bytes > 0 AS bytes, ends_with(root, name) AS root)"
        " FROM datasets ORDER BY dataset",
        "shards": "SELECT * REPLACE (bytes > 0 AS bytes, ends_with(path, shard) AS path)"
        " FROM shards ORDER BY dataset, shard_index",
        "bad_shards": "SELECT dataset, shard, path, error FROM bad_shards",
        "macros": "SELECT uniform(draw_key, 7) AS u, round(gumbel(draw_key, 7), 9) AS g,"
        " bucket(dataset_row, 100) AS b FROM samples WHERE dataset IN ('raw', 'dotted')"
        " ORDER BY dataset, dataset_row",
    }
    # The size of an encoded picture is up to its encoder.
    sizes = ("png_length", "image_length")
    tables = {name: Catalog().query(sql) for name, sql in queries.items()}
    return {
        name: {
            field.name: [str(field.type), plain(column.to_pylist())]
            for field, column in zip(table.schema, table.columns, strict=True)
            if field.name not in sizes
        }
        for name, table in tables.items()
    }


def steady(value):
    """JSON output with its keys, less the values that differ by machine, wording or version."""
    varying = {"path", "root", "bytes", "fingerprint", "command", "sql", "version", "folder"}
    varying |= {"cache_bytes", "cache_limit", "limit", "entries"}
    if isinstance(value, dict):
        return {key: "any" if key in varying else steady(item) for key, item in value.items()}
    if isinstance(value, str):
        return value.replace(os.getcwd(), ".")
    return [steady(item) for item in value] if isinstance(value, list) else value


def inspect(run):
    """The JSON of the commands that only look."""
    write("loader.json", json.dumps(interrupt("staged")[0]))
    lines = (
        "show --json",
        "show best.manifest --json",
        "show mixed.manifest --json --db catalog.duckdb",
        "diff docs.manifest best.manifest --json",
        "trace staged.manifest --state loader.json --step 3 --world-size 2 --json",
        "query 'SELECT n, meta, quality FROM by_dataset.docs WHERE n < 2 ORDER BY n' --format json",
        "cache status --json",
    )
    return {line: steady(json.loads(succeed(run, line))) for line in lines}


def numbers(manifest):
    return [row["n"] for row in ManifestDataset(manifest, columns=["n"])]


def choose():
    """The Python methods that make manifests, and their reports."""
    found = {}
    with Catalog("catalog.duckdb") as cat:
        samples = cat.samples.c
        made = cat.manifest(sa.select(samples.sample_id).where(samples.n > 4), "late.manifest")
        found["manifest"] = [made.rows, Path(made.path).name, type(made.fingerprint).__name__]
        found["late"] = numbers(made)
        joined = "SELECT sample_id, sample_id AS twin FROM late"
        cat.manifest(joined, "twins.manifest", with_={"late": made}, ref=["twin"])
        found["twins"] = plain(ManifestDataset("twins.manifest", columns=["twin.n"])[0])
        found["query"] = cat.query("FROM owners", with_={"owners": "owners.csv"}).to_pylist()

        selections = {
            "weighted": {"tokens": "12", "per": "topic", "weights": {"a": 1, "b": 1}, "by": "n"},
            "lowest": {"rows": 3, "by": samples.quality, "lowest": True, "where": samples.n > 0},
            "far": {"max_per": 2, "per": ["topic"], "by": "quality", "from_median": True},
            "sampled": {"rows": 3, "by": "quality", "sample": True, "temperature": 2.0}
            | {"normalize": True, "min_quantile": 0.25, "seed": 4, "carry": ["n"]},
            "short": {"rows": 6, "hold_out_shards": 1, "shortfall": "keep"},
        }
        for name, options in selections.items():
            report = cat.select(f"{name}.manifest", from_="docs", **options)
            fields = "domain listed wanted available delivered rows distinct_rows most_copies"
            found[name] = attributes(report, "rows unit wanted delivered per no_score no_tokens")
            found[name]["domains"] = [attributes(d, f"{fields} short name") for d in report.domains]
            found[name]["n"] = numbers(report)
        found["script"] = type(cat.select(from_="docs", rows=1, print_sql=True)).__name__

        inputs = {"weighted.manifest": 3, "lowest.manifest": 1}
        report = cat.mix(inputs, "both.manifest", unit="tokens", size="shortest", seed=2)
        fields = "name weight wanted available delivered rows"
        found["mix"] = attributes(report, "rows unit") | {"n": numbers(report)}
        found["mix"]["components"] = [attributes(part, fields) for part in report.components]

        found["show"] = steady(cat.show("both.manifest"))
        found["diff"] = steady(cat.diff("lowest.manifest", "far.manifest"))
        sample = ManifestDataset("docs.manifest")[0]["sample_id"]
        found["trace"] = cat.trace("docs.manifest", interrupt("docs")[0], sample=sample)
        found["verify"] = attributes(cat.verify(made, deep=True), "shards rows problems ok")
        found["cache"] = steady(cat.cache("warm", made, columns=["text"]))
        cat.report(made, output="report.html", gallery=1, seed=1)
        found["report"] = "<html" in Path("report.html").read_text()
        for kind in ("indices", "mirror", "arrow", "webdataset"):
            cat.export(made, kind, as_=kind, parts=["docs", "tag"] if kind == "mirror" else None)
            files = (path for path in Path(kind).rglob("[!.]*") if path.is_file())
            found[kind] = sorted(path.as_posix() for path in files)
    return found


def doubled(row):
    if row["n"] == 3:
        raise loaders.ShardcatError("Three is bad.")
    return row["n"] * 2


def train():
    """What `RUNS` leaves out of `loaders`."""
    found = {}
    dataset = ManifestDataset("docs.manifest", columns=["n"], roots={"docs": "docs"})
    found["rows"] = plain([len(dataset), dataset[-1]])

    sampler = BatchSampler(dataset, 2, shuffle=True, seed=5, drop_last=True, rank=0, world_size=1)
    sampler.set_epoch(1)
    found["sampler"] = plain(list(DataLoader(dataset, batch_sampler=sampler)))
    sampler.load_state_dict(sampler.state_dict())
    found["sampler_steps"] = len(sampler)

    loader = Loader(dataset, 3, shuffle=True, num_workers=1, device="cpu", decode="cpu")
    found["endless"] = plain([batch for _, batch in zip(range(4), loader.endless(), strict=False)])
    found["position"] = [len(loader), loader.epoch, loader.state_dict()["step"]]
    loader.close()

    dataset = ManifestDataset("docs.manifest", transform=doubled)
    options = {"on_error": "replace", "error_log": "bad.jsonl", "max_error_rate": 0.5}
    loader = Loader(dataset, 4, collate_fn=list, **options)
    found["replaced"] = list(loader)
    stats = loader.stats()
    found["stats"] = {key: type(value).__name__ for key, value in stats.items()}
    found["stats"] |= {key: stats[key] for key in ("rows", "batches", "replaced_rows")}
    logged = json.loads(Path("bad.jsonl").read_text())
    found["log"] = logged | {"error": type(logged["error"]).__name__}

    small = ManifestDataset("photos.manifest", images="tensor", image_size=(1, 1))
    found["image_size"] = list(small[0]["image"].shape)
    encoded = ManifestDataset("photos.manifest", images="bytes")[0]["image"]
    found["bytes"] = encoded == Path("photos/cat/0.png").read_bytes()
    return found


def maintain(run):
    """A second catalog, through a dataset's life."""
    found = {}
    cat = Catalog("other.duckdb")
    fields = "shards rows scanned removed"
    for n in range(3):
        write(f"{'new' if n < 2 else 'newer'}/s{n}.jsonl", jsonl([{"n": n}]))
    write("new/broken.jsonl", '{"n": 1}\n{"n"\n')
    report = cat.build("new", skip_bad=True, workers=1)
    found["bad"] = attributes(report, fields) | {"bad": [Path(name).name for name in report.bad]}
    os.remove("new/broken.jsonl")
    os.remove("new/s0.jsonl")
    found["missing"] = [run("verify", "--db", "other.duckdb")[0], cat.verify().ok]
    found["add"] = attributes(cat.build("newer", name="new", add=True, prune=True), fields)
    succeed(run, "annotate new --hash n --as digest --db other.duckdb")
    found["redo"] = cat.annotate("new", hash="n", as_="digest", redo=True).annotated
    succeed(run, "build newer --name new --replace --db other.duckdb")
    found["shell"] = cat.shell("-c", "CREATE TABLE notes AS SELECT n, digest FROM samples")
    found["csv"] = succeed(run, "query 'FROM notes' --format csv --db other.duckdb").split()
    cat.drop("new")
    found["dropped"] = cat.query("FROM datasets").num_rows
    try:
        cat.drop("new")
    except catalog.ShardcatError as error:
        found["error"] = isinstance(error, loaders.ShardcatError)
    found["statuses"] = [run("show", "absent.manifest")[0], run("show", "--absent")[0]]
    cat.close()
    return found


def store(run):
    """From the shards to the files that the release stored, and what they gave."""
    found = {"build": build(), "annotate": annotate(), "views": views()}
    make_manifests(run)
    found["batches"] = {name: read(name) for name in MANIFESTS}
    stopped = {name: interrupt(name) for name in RUNS}
    write("states.json", json.dumps({name: state for name, (state, _) in stopped.items()}))
    found["resumed"] = {name: batches for name, (_, batches) in stopped.items()}
    found["export"] = export()
    # As a kill leaves it: each exported file is whole or absent.
    for file in sorted(Path("exported").glob("*.parquet"))[2:]:
        file.unlink()
    return found


def use(run):
    """The rest of the program, which needs the files of `store`."""
    return {
        "inspect": inspect(run),
        "choose": choose(),
        "train": train(),
        "maintain": maintain(run),
    }

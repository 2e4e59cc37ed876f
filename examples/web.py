"""Select web documents up to a token budget, by score and by domain, from a catalog that is kept.

Without OUTPUT_BASE this is a trial: it fills in the flags that a small corpus needs.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from catalog import Catalog, ShardcatError
from examples import scaffold, synthetic

# Each flag's type, default and help, under the two headings of args.yaml.
FLAGS: dict[str, dict[str, tuple[type, Any, str]]] = {
    "select_options": {
        "data_dirs": (list, ["documents"], "folders whose chosen rows are written"),
        "indices_dir": (str, "indices", "where the chosen row numbers go"),
        "num_proc": (int, 8, "processes that scan and write"),
        "held_out_shards": (int, 100, "leave out the last N shards"),
        "argument_file": (str, "args.yaml", "where these flags are recorded"),
        "tokens_dir": (str, "tokens", "folder of token counts"),
        "token_suffix": (str, ".npy", "what follows a shard's stem there"),
        "annotations_dir": (str, None, "folder of scores"),
        "annotation_suffix": (str, ".npy", "what follows a shard's stem there"),
        "domains_dir": (list, None, "folders of domains"),
        "domain_suffix": (list, [".npy"], "one for each of them, or one for all"),
        "ref_distribution": (str, None, "JSON list of each domain's share of the tokens"),
    },
    "filter_options": {
        "num_tokens": (int, None, "the budget"),
        "invert": (bool, False, "negate the scores, so that the lowest come first"),
        "from_median": (bool, False, "farthest from the median first; with --invert, nearest"),
        "threshold": (float, None, "leave out scores below this"),
        "quantile_threshold": (float, None, "leave out scores below this quantile of a domain"),
        "do_sample": (bool, False, "draw by Gumbel top-k"),
        "temperature": (float, 1.0, "what scores are divided by before the draw"),
        "normalize": (bool, False, "standardise each domain's scores before the draw"),
        "seed": (int, 42, "for draws and ties"),
        "multi_epoch": (bool, False, "repeat the rows of a domain that is short"),
    },
}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise ValueError(text)
    return text[0].lower() in "ty1"


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("input_base", nargs="?", type=Path, help="default: a small made-up corpus")
    flags.add_argument("output_base", nargs="?", type=Path, help="a new or empty folder")
    flags.add_argument("--work", type=Path, help="folder for the catalog and the manifests")
    for name, (kind, default, about) in (FLAGS["select_options"] | FLAGS["filter_options"]).items():
        how: dict[str, Any] = {"nargs": "*"} if kind is list else {"type": kind}
        if kind is bool:
            how = {"type": boolean, "nargs": "?", "const": True}
        names = [f"--{name}", *(["-w"] if name == "num_proc" else [])]
        flags.add_argument(*names, default=default, help=f"{about} (default: {default})", **how)
        if kind is bool:
            flags.add_argument(
                f"--no{name}", dest=name, action="store_false", help=argparse.SUPPRESS
            )
    args = flags.parse_intermixed_args(argv)
    work = scaffold.work_folder(args.work, "web", args.input_base)
    if args.output_base is None:
        corpus = args.input_base or scaffold.made_up(work, synthetic.write_web, 2000)
        output = Path(tempfile.mkdtemp(prefix="trial-", dir=work))
        flags.set_defaults(input_base=corpus, output_base=output, num_proc=1, held_out_shards=1)
        flags.set_defaults(num_tokens=200_000, annotations_dir="scores")
        args = flags.parse_intermixed_args(argv)
    if args.num_tokens is None:
        flags.error("--num_tokens is required")
    if args.ref_distribution and not args.domains_dir:
        flags.error("--ref_distribution needs --domains_dir")
    if 1 != len(args.domain_suffix) < len(args.domains_dir or ()):
        flags.error("give one --domain_suffix for each --domains_dir, or one for all")
    args.work = work
    return args


def index(cat: Catalog, args: argparse.Namespace) -> tuple[str, list[str], list[str]]:
    """Add what the catalog lacks. Gives the score's column, the domains', and the parts to copy."""
    base, sidecars = args.input_base, {}

    def column(folder: str, suffix: str) -> str:
        name = re.sub(r"\W", "_", f"of_{Path(folder)}_{suffix}")
        sidecars[name] = base / folder / f"*{suffix}"
        return name

    tokens = column(args.tokens_dir, args.token_suffix)
    score = column(args.annotations_dir, args.annotation_suffix) if args.annotations_dir else "0"
    folders = args.domains_dir if args.ref_distribution else []
    suffixes = args.domain_suffix * len(folders)
    domains = [column(*pair) for pair in zip(folders, suffixes, strict=False)]
    first = min(base.glob(f"{args.tokens_dir}/*{args.token_suffix}"), default=None)
    if first is None:
        raise ShardcatError(f"Nothing matches {sidecars[tokens]}. Check --tokens_dir.")
    stem, parts = first.name.removesuffix(args.token_suffix), []
    shards = Path("documents" if (base / "documents").is_dir() else [*args.data_dirs, "-"][0])
    for folder in args.data_dirs:
        endings = [path.name[len(stem) :] for path in sorted(base.glob(f"{folder}/{stem}[._]*"))]
        if not endings:
            raise ShardcatError(f"{base / folder} has no file for {stem}. Check --data_dirs.")
        parts += ["web"] if Path(folder) == shards else [column(folder, end) for end in endings]
    report = cat.build(
        base / shards,
        name="web",
        sidecar=sidecars,
        sidecars_only=True,
        tokens=tokens,
        prune=True,
        workers=args.num_proc,
    )
    print(f"Catalog {cat.path}: scanned {report.scanned:,} shards")
    return score, domains, parts


def select(cat: Catalog, args: argparse.Namespace, score: str, domains: list[str]) -> Path:
    """Write the manifest, and say where it departs from the wanted mixture."""
    absolute = args.threshold is not None
    options = {
        "tokens": args.num_tokens,
        "hold_out_shards": max(args.held_out_shards, 0),
        "per": domains,
        "weights": args.ref_distribution,
        "by": score,
        "lowest": args.invert,
        "from_median": args.from_median,
        "where": f"{score} {'<= -' if args.invert else '>='} {args.threshold}"
        if absolute
        else None,
        "min_quantile": None if absolute else args.quantile_threshold,
        "seed": args.seed,
    }
    if args.do_sample and (absolute or args.quantile_threshold is not None):
        options |= {"sample": True, "temperature": 1e300}  # Rows that pass are equally likely.
    elif args.do_sample:
        options |= {"sample": True, "temperature": args.temperature, "normalize": args.normalize}
    path: Path = args.work / f"{scaffold.digest(args.output_base.absolute(), options)}.manifest"
    report = cat.select(path, shortfall="repeat" if args.multi_epoch else "keep", **options)
    for domain in filter(lambda domain: domain.listed, report.domains):
        short = f", short of {domain.wanted - domain.available:,} tokens" if domain.short else ""
        print(f"Domain {domain.name}: {domain.rows:,} rows, {domain.delivered:,} tokens{short}")
    if report.delivered < 0.99 * args.num_tokens and not args.multi_epoch:
        kept, report = report, cat.select(path, shortfall="redistribute", **options)
        added = report.delivered - kept.delivered
        skew = f" Other domains add {added:,}, which skews the mixture." if added else ""
        print(f"Warning: only {kept.delivered:,} tokens are as wanted.{skew}", file=sys.stderr)
    print(f"Selected {report.delivered:,} of {args.num_tokens:,} tokens into {path}")
    return path


def write(cat: Catalog, args: argparse.Namespace, manifest: Path, parts: list[str]) -> None:
    output = args.output_base
    cat.export(manifest, output, as_="indices", workers=1)
    if parts:
        cat.export(manifest, output, as_="mirror", parts=parts, workers=args.num_proc)
    # An export names each folder by its last part.
    for made, wanted in [
        ("indices", args.indices_dir),
        *((Path(d).name, d) for d in args.data_dirs),
    ]:
        for file in (output / made).glob("*.*") if Path(made) != Path(wanted) else ():
            os.renames(file, output / wanted / file.name)
    lines = []
    for heading, names in FLAGS.items():
        paths = ["input_base", "output_base"] if heading == "select_options" else []
        lines.append(f"{heading}:")
        for name in (*paths, *names):
            # JSON is YAML, once 1e-05 is spelled 1.0e-05.
            text = json.dumps(getattr(args, name), default=str)
            lines.append(f"  {name}: " + re.sub(r"^(-?\d)e", r"\1.0e", text))
    (output / args.argument_file).parent.mkdir(parents=True, exist_ok=True)
    (output / args.argument_file).write_text("\n".join(lines) + "\n")
    print(f"Wrote {output}")


def main(argv: Sequence[str] | None = None) -> Path:
    args = parse(argv)
    cat = Catalog(args.work / "catalog.duckdb")
    score, domains, parts = index(cat, args)
    write(cat, args, select(cat, args, score, domains), parts)
    return Path(args.output_base)


if __name__ == "__main__":
    scaffold.run(main)

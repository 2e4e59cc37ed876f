"""Try `python -m catalog.workloads.web`, whose flags this takes.

Without OUTPUT_BASE it is a trial: it fills in the flags that a small corpus needs. Without
INPUT_BASE too, the corpus is a made-up one.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from catalog.workloads import web
from catalog.workloads.web.flags import parser
from examples import scaffold, synthetic

TRIAL = (
    "-w",
    "1",
    "--held_out_shards",
    "1",
    "--num_tokens",
    "200000",
    "--annotations_dir",
    "scores",
)


def main(argv: Sequence[str] | None = None) -> Path:
    given = list(sys.argv[1:] if argv is None else argv)
    args, paths = parser(with_paths=False).parse_known_args(given)
    if len(paths) > 1:
        return web.main(given)
    work = scaffold.work_folder(args.work, "web", paths[0] if paths else None)
    corpus = paths[0] if paths else str(scaffold.made_up(work, synthetic.write_web, 2000))
    output = tempfile.mkdtemp(prefix="trial-", dir=work)
    flags = [word for word in given if word not in paths]
    return web.main([corpus, output, "--work", str(work), *TRIAL, *flags])


if __name__ == "__main__":
    scaffold.run(main)

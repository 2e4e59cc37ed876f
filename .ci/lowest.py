"""Print pip constraints that hold each dependency to its lower bound in pyproject.toml."""

import re
import sys
import tomllib
from pathlib import Path


def pin(requirement: str) -> str:
    found = re.match(r"([\w.-]+)(?:\[.*?\])?\s*>=\s*([\w.]+)", requirement)
    if found is None:
        sys.exit(
            f"{requirement!r} in pyproject.toml has no lower bound. Write it as NAME>=VERSION."
        )
    return "==".join(found.groups())


def main(extras: list[str]) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = (line for extra in extras for line in project["optional-dependencies"][extra])
    for line in map(pin, (*project["dependencies"], *optional)):
        # constraints.txt chooses torch, since another build is gigabytes.
        if not line.startswith("torch=="):
            print(line)


if __name__ == "__main__":
    main(sys.argv[1].split(",") if sys.argv[1:] else [])

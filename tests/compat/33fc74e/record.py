"""Run program.py under release 33fc74e, in an empty folder, and keep what it stored and gave."""

import gzip
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import click
import program

import catalog
import loaders
from catalog.cli import commands

HERE = Path(__file__).parent


def run(*words):
    done = subprocess.run([sys.executable, "-m", "catalog", *words], stdout=subprocess.PIPE)
    return done.returncode, done.stdout.decode()


def signatures():
    """Each public class and method, with the name, kind and default of its parameters."""
    found = {}
    for package in (catalog, loaders):
        for name in package.__all__:
            public = getattr(package, name)
            if issubclass(public, Exception):
                continue
            members = {f".{key}": item for key, item in vars(public).items() if key[0] != "_"}
            methods = {key: item for key, item in members.items() if inspect.isfunction(item)}
            methods.pop(".trim", None)  # The manual does not name it.
            for suffix, function in ({"": public} | methods).items():
                found[f"{package.__name__}.{name}{suffix}"] = [
                    [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
                    for p in inspect.signature(function).parameters.values()
                ]
    return found


def flags():
    return {
        name: {
            spelling: {
                "switch": option.is_flag,
                "repeats": option.multiple,
                "choices": list(getattr(option.type, "choices", ())),
            }
            for option in command.params
            if isinstance(option, click.Option)
            for spelling in option.opts
        }
        for name, command in ({"": commands} | commands.commands).items()
    }


def save(name, sections):
    """JSON with a line for each entry of each section."""

    def lines(section):
        if not isinstance(section, dict):
            return json.dumps(section)
        entries = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in section.items())
        return "{\n  " + ",\n  ".join(entries) + "}"

    parts = (f"{json.dumps(key)}: {lines(section)}" for key, section in sections.items())
    (HERE / name).write_text("{" + ",\n".join(parts) + "}\n")


def main():
    stored = HERE / "stored"
    program.write_shards()
    results = program.store(run)
    shutil.copytree(".", stored, ignore=shutil.ignore_patterns("catalog.duckdb", "*.lock*"))
    packed = gzip.compress(Path("catalog.duckdb").read_bytes(), mtime=0)
    (stored / "catalog.duckdb.gz").write_bytes(packed)
    unopened = (name for name, options in program.DATASETS.items() if "sidecars_only" in options)
    times = {
        str(f): f.stat().st_mtime_ns for name in unopened for f in sorted(Path(name).iterdir())
    }
    (stored / "times.json").write_text(json.dumps(times))
    save("results.json", results | program.use(run))
    names = {package.__name__: package.__all__ for package in (catalog, loaders)}
    save("interface.json", {"names": names, "signatures": signatures(), "flags": flags()})


if __name__ == "__main__":
    main()

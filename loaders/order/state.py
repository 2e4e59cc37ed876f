"""A saved loader state: a counter, and all that the order depends on."""

from collections.abc import Mapping
from typing import Any

from loaders.errors import ShardcatError, listed
from loaders.manifest.file import Manifest
from loaders.manifest.identity import spelled_cuts
from loaders.order import rules
from loaders.order.rules import Options
from loaders.units import whole_number

VERSION = 2


def save_state(manifest: Manifest, options: Options, epoch: int, step: int) -> dict[str, Any]:
    pieces = rules.pieces_digest(manifest, options.shuffle)
    return {
        "version": VERSION,
        "order_version": options.version,
        "fingerprint": manifest.fingerprint,
        **({"pieces": pieces} if pieces else {}),
        "rows": len(manifest),
        "global_batch_size": options.global_batch_size,
        "shuffle": rules.to_json(options.shuffle),
        "seed": options.seed,
        "batching": rules.to_json(options.batching),
        "drop_last": options.drop_last,
        "epoch": epoch,
        "step": step,
    }


def read_state(state: Mapping[str, Any], manifest: Manifest) -> tuple[Options, int, int]:
    """The options, epoch and step of a state that was saved over this manifest."""
    if not isinstance(state, Mapping) or "version" not in state:
        found = (
            f"has the keys {listed(state)}" if isinstance(state, Mapping) else f"is {state!r:.60}"
        )
        raise ShardcatError(
            f"This is not a loader state: it {found}. Pass what state_dict() returned."
        )
    try:
        for name, known in (("version", VERSION), ("order_version", rules.VERSION)):
            if state[name] not in range(1, known + 1):
                raise ShardcatError(
                    f"The loader state has {name} {state[name]}, and this shardcat has {known}. "
                    "Resume with the shardcat that saved it, or start afresh."
                )
        # Version 1 did not record how files were cut into rows.
        expected = manifest.header.fingerprint if state["version"] == 1 else manifest.fingerprint
        if state["fingerprint"] != expected:
            cuts = spelled_cuts(manifest.inventory)
            hint = cuts and f"How files are cut into rows counts too ({cuts}). "
            raise ShardcatError(
                f"The loader state is from another manifest: it has the fingerprint "
                f"{state['fingerprint']} and {state['rows']:,} rows, but {manifest.path} has "
                f"{expected} and {len(manifest):,}. {hint}Use that manifest, or start afresh."
            )
        if state["version"] == 1:
            manifest.warn_of_unchecked_cuts("The loader state")
        options = Options(
            whole_number("global_batch_size", state["global_batch_size"]),
            rules.from_json(state["shuffle"]),
            state["seed"],
            rules.from_json(state["batching"]),
            state["drop_last"],
            int(state["order_version"]),
        )
        pieces = rules.pieces_digest(manifest, options.shuffle)
        if pieces and state["pieces"] != pieces:
            raise ShardcatError(
                f"The loader state is from a manifest with the same rows as {manifest.path}, but "
                f"other pieces ({state['pieces']}, not {pieces}), and Stream's order depends on "
                "them. Use that manifest, with roots= if the data has moved, or start afresh."
            )
        epoch, step = (whole_number(name, state[name], 0) for name in ("epoch", "step"))
    except (KeyError, TypeError, ValueError) as error:
        raise ShardcatError(
            f"This is not a loader state ({type(error).__name__}: {error}). "
            "Pass what state_dict() returned."
        ) from error
    return options, epoch, step


def check_same(saved: Options, now: Options) -> None:
    differences = [
        f"{name} was {value!r} and is now {getattr(now, name)!r}"
        for name, value in vars(saved).items()
        if value != getattr(now, name) and name != "version"
    ]
    if differences:
        raise ShardcatError(
            f"The loader state does not fit: {'; '.join(differences)}. Resume with the same "
            "options. On another number of ranks, keep batch_size times world_size the same."
        )

"""`mesh=`: which share of each batch a process of a torch DeviceMesh takes."""

from typing import Any

from loaders.errors import UsageError, listed

_DATA = ("dp", "data", "batch", "replicate", "shard", "fsdp", "ddp", "hsdp")
_MODEL = (
    "tp",
    "tensor",
    "model",
    "mp",
    "cp",
    "context",
    "sp",
    "sequence",
    "pp",
    "pipe",
    "pipeline",
)


def data_parallel_place(mesh: Any) -> tuple[int, int]:
    """This process's rank among those that get different data, and their number."""
    names, place = getattr(mesh, "mesh_dim_names", None), None
    if not names or (place := mesh.get_coordinate()) is None:
        raise UsageError(
            "mesh must be a DeviceMesh that has this process, and names for its dimensions, as in "
            "mesh_dim_names=('dp', 'tp')."
        )
    rank, ranks = 0, 1
    for name, size, at in zip(names, mesh.shape, place, strict=True):
        words = set(name.lower().split("_")) - {"parallel"}
        if words <= set(_DATA):
            rank, ranks = rank * size + at, ranks * size
        elif size > 1 and not words <= set(_MODEL):
            raise UsageError(
                f"Do ranks along the mesh's dimension {name!r} get the same data? Name it by "
                f"{listed(_MODEL, 11)} if so, and by {listed(_DATA, 8)} if not. Or pass rank= "
                "and world_size=."
            )
    return rank, ranks

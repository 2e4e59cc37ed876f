"""SCISOR's loaders of pre-batched `.pt` files: trimmed sub-batches, a whole one for each rank."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any, cast

from torch.utils.data import DataLoader

import loaders
from catalog.workloads._work import PathLike, Tables, Work, absolute, literal, tables_of

__all__ = [
    "get_dataloaders",
    "get_nested_processed_dataloader",
    "get_processed_dataloader",
    "get_processed_test_dataloader",
]

_TENSORS = ("x", "t", "S", "x_t", "log_alignments")
_SEGMENTS = 30
_SEGMENT = "if(contains(shard, '/'), split_part(shard, '/', 1), '.')"
_EPOCH = r"try_cast(regexp_extract(shard, 'epoch_(\d+)[^/]*$', 1) AS INTEGER)"


class _NoFiles(loaders.ShardcatError):
    """The limits leave none."""


class _Tuples(loaders.Loader):
    def __iter__(self) -> Iterator[Any]:
        return map(itemgetter(*_TENSORS), super().__iter__())

    def endless(self) -> Iterator[Any]:
        return map(itemgetter(*_TENSORS), super().endless())


def get_processed_dataloader(
    data_dir: PathLike,
    batch_size: int = 64,
    num_workers: int = 0,
    shuffle: bool = False,
    pad_token_id: int = 1,
    **options: Any,
) -> loaders.Loader:
    """The files that lie in the folder itself. `options` are the workload's, and a Loader's."""
    options = {"drop_last": True} | options
    return _loader(data_dir, "*.pt", [], batch_size, num_workers, shuffle, pad_token_id, **options)


def get_processed_test_dataloader(
    data_dir: PathLike,
    batch_size: int = 64,
    num_workers: int = 0,
    shuffle: bool = False,
    pad_token_id: int = 1,
    max_epochs: int = 10,
    **options: Any,
) -> loaders.Loader:
    """Of files named with `epoch_NN`, those below `max_epochs`. No sub-batch is dropped."""
    early = [f"coalesce({_EPOCH} < {int(max_epochs)}, true)"]
    return _loader(
        data_dir, "*.pt", early, batch_size, num_workers, shuffle, pad_token_id, **options
    )


def get_nested_processed_dataloader(
    data_dir: PathLike,
    batch_size: int = 64,
    num_workers: int = 0,
    shuffle: bool = False,
    pad_token_id: int = 1,
    max_segment: str | int | None = None,
    min_segment: str | int | None = None,
    **options: Any,
) -> loaders.Loader:
    """The files at any depth, whose top folders lie between the two names."""
    limits = [
        f"{_SEGMENT} {sign} {literal(name if isinstance(name, str) else f'{name:03}')}"
        for sign, name in (("<=", max_segment), (">=", min_segment))
        if name is not None
    ]
    options = {"drop_last": True} | options
    return _loader(
        data_dir, "**/*.pt", limits, batch_size, num_workers, shuffle, pad_token_id, **options
    )


def get_dataloaders(
    cfg: Any, **options: Any
) -> tuple[loaders.Loader, loaders.Loader | DataLoader[Any]]:
    """For training and for validation, by SCISOR's Hydra configuration."""
    data, train = cfg.data, cfg.train
    options |= {"batch_size": train.batch_size, "num_workers": _setting(cfg, "num_workers", 1)}
    options["pad_token_id"] = cfg.model.forward_kwargs.pad_token_id
    if data.data not in ("uniref50", "uniref90"):
        raise loaders.ShardcatError(f"cfg.data.data is {data.data!r}. Give uniref50 or uniref90.")
    first, second = (
        options | {"shuffle": _setting(train, name, data.data == "uniref90")}
        for name in ("shuffle_train", "shuffle_valid")
    )
    if data.data == "uniref50":
        setting, count = "train.n_val_epochs", _setting(train, "n_val_epochs", 1)
        make_train = partial(get_processed_dataloader, data.train_path, **first)
        make_valid = partial(get_processed_test_dataloader, data.valid_path, max_epochs=count)
        remedy = "raise it"
    else:
        setting, count = "data.n_val_shards", _setting(data, "n_val_shards", 1)
        last = _setting(data, "max_segment", _SEGMENTS - count)
        nested = partial(get_nested_processed_dataloader, data.train_path)
        make_train = partial(nested, min_segment=0, max_segment=last, **first)
        end = min(int(last) + count, _SEGMENTS - 1)
        make_valid = partial(nested, min_segment=int(last) + 1, max_segment=end)
        remedy = f"set cfg.data.max_segment, which is {int(last):03}, below the last segment"
    refusal = None
    valid: loaders.Loader | DataLoader[Any]
    try:
        valid = make_valid(**second)
    except _NoFiles:
        valid = DataLoader(cast(Any, []), batch_size=None)
        if count:
            refusal = (
                f"cfg.{setting} is {count}, but no file is left for validation. To validate, "
                f"{remedy}. To do without, set cfg.{setting} to 0."
            )
    return make_train(refusal=refusal), valid


def _setting(section: Any, name: str, default: Any) -> Any:
    return getattr(section, name) if name in section else default


def _loader(
    data_dir: PathLike,
    pattern: str,
    conditions: list[str],
    batch_size: int,
    num_workers: int,
    shuffle: bool,
    pad_token_id: int,
    *,
    work: PathLike | None = None,
    where: str | None = None,
    with_: Tables = None,
    skip_bad: bool = False,
    refusal: str | None = None,
    **options: Any,
) -> loaders.Loader:
    files = f"{absolute(data_dir)}/{pattern}"
    home = Work(work, "protein", files)
    home.build([files], "batches", format="pt", columns=_TENSORS, prune=True, skip_bad=skip_bad)
    wanted = " AND ".join([f"({where or 'true'})", *conditions])
    sql = f"SELECT sample_id FROM by_dataset.batches WHERE {wanted}"
    try:
        manifest = home.manifest(sql, refusal=refusal, **tables_of(with_))
    except loaders.ShardcatError:
        if home.catalog.query(f"{sql} LIMIT 1", with_=with_):
            raise
        raise _NoFiles(
            f"Nothing of {files} is left by where=, max_epochs or the segments. Widen them."
        ) from None
    followers = {"x": [], "x_t": ["log_alignments"]}
    options.setdefault("pin_memory", True)
    return _Tuples(
        loaders.ManifestDataset(manifest, columns=_TENSORS),
        1,
        shuffle=loaders.Shards() if shuffle else False,
        batching=loaders.SubBatches(batch_size),
        collate_fn=loaders.TrimPadding(pad_token_id, followers, anywhere=True),
        num_workers=num_workers,
        **options,
    )

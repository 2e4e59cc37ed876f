"""The Hugging Face Trainer, fed by a Loader. Only this module needs transformers."""

# It overrides private methods where transformers has no public hook: for where an epoch starts and
# ends, for the count of labels, and to write into a checkpoint before that is complete.
# tests/system/test_trainer.py and test_frameworks.py pin them.

import inspect
import json
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from loaders.arrays.columns import IGNORED
from loaders.collate import TrimPadding
from loaders.errors import ShardcatError, UsageError
from loaders.feed.device import map_tensors
from loaders.feed.evaluation import Evaluation, without_flag
from loaders.feed.pack import FLASH_KEYS
from loaders.isolation import check_packing
from loaders.loader import Loader
from loaders.order.batching.pack import Pack
from loaders.order.rules import Options
from loaders.order.state import STATE_FILE, planned_after
from loaders.padding import Pad

__all__ = ["Trainer"]

_ACCUMULATION = "gradient_accumulation_steps"
_LABELS = "labels", "shift_labels"
_BOUNDARIES = *FLASH_KEYS, "position_ids", "seq_idx", "use_cache"
"""What keeps packed documents apart. Most models take some of them only as `**kwargs`."""


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose `train_dataset` is a `loaders.Loader`.

        Trainer(model, TrainingArguments("runs/a", max_steps=1000), train_dataset=loader).train()

    It needs transformers 5.25 or later, from the extra `trainer`. With another subclass of the
    Trainer, put this one first: `class Mine(Trainer, Seq2SeqTrainer)`. A rank that only repeats a
    row adds no loss, with any `collate_fn` or `compute_loss`.

    Each checkpoint holds the Loader's state as `loader_state.json`, so resuming reads no batch
    twice. It refuses other options, another `gradient_accumulation_steps`, and another manifest
    unless that was made `--after` the checkpoint. `ignore_data_skip=True` starts the interrupted
    epoch afresh, with any manifest. With `enable_jit_checkpoint=True`, a preempted job saves its
    last finished update.

    A callback may call the Loader's `skip` and `set_batch_size`, and epochs end where the Loader's
    do. Give `max_steps` for a new manifest, and for a new batch size unless it is larger and the
    learning rate is constant.

    Under `Pack`, the model gets every key that keeps documents apart, and `use_cache` is turned off
    in all its configs. `loaders.check_packing` refuses a model that leaks, before the first update
    and before an evaluation.

    The arguments and their defaults are those of `transformers.Trainer`, with these rules.

    Args:
        train_dataset: A Loader. It alone decides the order, batch size, collation and workers. Its
            `world_size` must be the Trainer's data-parallel size.
        eval_dataset: May be a Loader. Each row then counts once, and the loss is the mean over all
            labelled tokens, or else over all rows. A `ManifestDataset` is batched by the Trainer.
        data_collator: Refused unless the Loader has a `collate_fn`, which makes the training
            batches.
        args: A `per_device_train_batch_size`, `data_seed`, `dataloader_drop_last` or
            `train_sampling_strategy` that is neither the default nor the Loader's is refused, and
            so is `auto_find_batch_size`. `remove_unused_columns` drops the columns that `forward`
            does not name, but nothing that your own `collate_fn` returns. `label` is not renamed to
            `labels`.
        check_packing: Default True. Pass False if documents may see each other, or if your own
            `compute_loss` or `collate_fn` keeps them apart.
    """

    control: Any
    compute_loss: Any
    _planned_epochs = 0
    _comes_from_elsewhere = False
    """With `ignore_data_skip`: whether the checkpoint was trained on another manifest."""
    _evaluation: Evaluation | None = None
    _is_first_step = False

    def __init__(self, *args: Any, check_packing: bool = True, **kwargs: Any) -> None:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise ShardcatError(
                f"The Trainer of transformers {transformers.__version__} cannot resume a Loader. "
                'Upgrade it: pip install "transformers[torch]>=5.25"'
            )
        super().__init__(*args, **kwargs)
        self._update, self._checks_packing = _Update(), check_packing
        if self.train_dataset is None:
            return
        loader = self._loader
        collator = args[2] if len(args) > 2 else kwargs.get("data_collator")
        if collator is not None and loader._delivery.collate_fn is None:
            raise UsageError(
                "data_collator would not see the training batches, which the Loader makes. "
                "Give it to the Loader too, as collate_fn."
            )
        if self.args.auto_find_batch_size:
            raise UsageError("auto_find_batch_size cannot change a Loader's batches. Turn it off.")
        _refuse_other_settings(self.args, loader)
        # The logs and DeepSpeed's "auto" settings read these.
        self.args.per_device_train_batch_size = self._train_batch_size = loader.batch_size
        self.args._loaders_batch_size = loader.batch_size  # For another Trainer of these arguments.

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint and self.args.ignore_data_skip:
            self._restore_what_fits(Path(str(checkpoint)))
        elif checkpoint:
            self._restore(Path(str(checkpoint)))
        # A preemption checkpoint must hold what the other callbacks do at the end of a step.
        self.callback_handler.callbacks.sort(
            key=lambda c: type(c).__name__ == "JITCheckpointCallback"
        )
        self._is_first_step = True
        return super().train(checkpoint or resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = self._loader
        ranks = loader.state_dict()["global_batch_size"] // loader.batch_size
        per_rank = self._train_batch_size * self.args.gradient_accumulation_steps
        replicas = self.get_total_train_batch_size(self.args) // per_rank
        if ranks != replicas:
            raise UsageError(
                f"The Loader's world_size is {ranks}, but the Trainer's data-parallel size is "
                f"{replicas}. Leave out rank and world_size, or give the data-parallel ones."
            )
        if ranks == self.args.world_size and loader._cursor.rank != self.args.process_index:
            raise UsageError(
                f"The Loader's rank is {loader._cursor.rank}, but this process is the Trainer's "
                f"rank {self.args.process_index}. Leave out rank and world_size."
            )
        return loader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """The schedule is planned at the run's first batch size, so a resumed run has the same."""
        plan = self._loader._cursor.refresh()
        first_epoch = _Sized(dataloader, plan.steps_at(plan.options.sizes[0]))
        self._planned_epochs, *rest = super().set_initial_training_values(args, first_epoch)
        # Epochs may grow shorter, and max_steps must still be reached.
        return sys.maxsize if args.max_steps > 0 else self._planned_epochs, *rest

    def _init_training_state(
        self, max_steps: int, updates: int, epochs: int, checkpoint: Any, *args: Any
    ) -> tuple[int, int]:
        """The epoch and batch to go on from."""
        epoch, _ = super()._init_training_state(
            max_steps, updates, self._planned_epochs, checkpoint, *args
        )
        cursor = self._loader._cursor
        if checkpoint and not self.args.ignore_data_skip:
            return cursor.upcoming
        if checkpoint and self._comes_from_elsewhere:
            cursor.begin_in(epoch)
        elif checkpoint and cursor.loaded:
            cursor.start(epoch := cursor.upcoming[0])
        return epoch, 0

    def _run_epoch(self, *, epoch: int, resume_from_checkpoint: Any, **kwargs: Any) -> None:
        """The Loader says where an epoch ends, since callbacks may skip or change its size."""
        if self._loader._cursor.has_skipped_past(epoch):
            self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            return
        accumulation = self.args.gradient_accumulation_steps
        # The base class finds the start of an update from this count, which a skip may shift.
        done = -(-kwargs["steps_trained_in_current_epoch"] // accumulation) * accumulation
        kwargs |= {"steps_in_epoch": sys.maxsize, "num_update_steps_per_epoch": sys.maxsize}
        kwargs["steps_trained_in_current_epoch"] = done
        self.callback_handler.callbacks.insert(0, progress := _Progress(self._loader, self._update))
        try:
            super()._run_epoch(epoch=epoch, resume_from_checkpoint=resume_from_checkpoint, **kwargs)
        finally:
            self.callback_handler.callbacks.remove(progress)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A rank that only repeats a row to keep in step adds no gradient."""
        inputs = self._for_model(inputs)
        if self._is_first_step:
            self._keep_documents_apart(model, inputs, self._loader)
            self._is_first_step = False
        if not (self._update.are_padding and self._update.are_padding[0]):
            return super().training_step(model, inputs, *args, **kwargs)
        # Wrapped and not overridden, since a subclass's compute_loss need not call ours.
        compute = self.compute_loss
        self.compute_loss = lambda *args, **kwargs: compute(*args, **kwargs) * 0
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        finally:
            self.compute_loss = compute

    def _keep_documents_apart(self, model: Any, inputs: Any, loader: Loader) -> None:
        if not _packs(loader):
            return
        # With a cache, transformers makes one causal mask for a whole sequence. A model inside
        # another reads its own config, unless the outer one hands the argument on.
        for module in self.model.modules():
            if hasattr(config := getattr(module, "config", None), "use_cache"):
                config.use_cache = False  # type: ignore[union-attr]
        if not self._checks_packing:
            return
        try:
            with self.compute_loss_context_manager():
                check_packing(model, self._prepare_inputs(inputs))
        except ShardcatError as error:
            raise ShardcatError(
                f"{error} If your own code keeps documents apart, give the Trainer "
                "check_packing=False."
            ) from error.__cause__

    def _for_model(self, batch: Any) -> Any:
        self._set_signature_columns_if_needed()
        return batch if "is_padding" in (self._signature_columns or ()) else without_flag(batch)

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self._evaluation or not any(are_padding := self._update.are_padding):
            return super()._get_num_items_in_batch(batch_samples, *args, **kwargs)
        counted = [
            {**batch, **{name: batch[name] * 0 + IGNORED for name in _LABELS if name in batch}}
            if is_padding and isinstance(batch, Mapping)
            else batch
            for batch, is_padding in zip(batch_samples, are_padding, strict=False)
        ]
        count = super()._get_num_items_in_batch(counted, *args, **kwargs)
        return count if count is None else count + (count == 0)  # The loss is divided by it.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function, self._evaluation = dataloader.gather, dataloader
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function, self._evaluation = self.accelerator.gather_for_metrics, None
        loss, rows = dataloader.totals()
        if (name := f"{kwargs.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
            output.metrics[name] = loss
        return output._replace(num_samples=rows)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        inputs_of_model = self._for_model(inputs)
        if self._evaluation.is_first_batch:
            self._keep_documents_apart(model, inputs_of_model, self._evaluation.loader)
        # The base class would divide this rank's loss by a count from all ranks.
        across, self.args.average_tokens_across_devices = (
            self.args.average_tokens_across_devices,
            False,
        )
        try:
            loss, *rest = super().prediction_step(model, inputs_of_model, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = across
        self._evaluation.add(loss, inputs, getattr(self, "_loss_shifts_labels", False))
        return loss, *rest

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The Loader as it is: `train` has moved it past those batches."""
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        loader, update, before = self._loader, self._update, self._upcoming_state()
        # An update's batches are all drawn first, and a collate_fn may write each over the last.
        copies = (
            self.args.gradient_accumulation_steps > 1 and loader._delivery.collate_fn is not None
        )

        def noted(batch: Any) -> Any:
            update.are_padding.append(loader.is_padding)
            return self._used_columns(map_tensors(batch, torch.clone) if copies else batch)

        update.are_padding.clear()
        batches, count = super().get_batch_samples(map(noted, epoch_iterator), *args, **kwargs)
        update.state_before = before if batches else None
        self.control.should_epoch_stop |= not batches
        return batches, count

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, str) and self.eval_dataset is not None:
            given = self.eval_dataset[given]
        if isinstance(given, Loader):
            return self._evaluation_of(given)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation_of(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _evaluation_of(self, loader: Loader) -> Evaluation:
        return Evaluation(loader, partial(self._used_columns, loader=loader))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        # First, so that a checkpoint is never complete, or pushed to a hub, without it.
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            state = dict(self._update.state_before or self._upcoming_state())
            state[_ACCUMULATION] = self.args.gradient_accumulation_steps
            (folder / STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)

    def _upcoming_state(self) -> dict[str, Any]:
        epoch, step = self._loader._cursor.upcoming
        return self._loader.state_dict() | {"epoch": epoch, "step": step}

    @property
    def _loader(self) -> Loader:
        loader: object = self.train_dataset
        if not isinstance(loader, Loader):
            raise UsageError(f"train_dataset is a {type(loader).__name__}. Give a loaders.Loader.")
        return loader

    def _restore(self, checkpoint: Path) -> None:
        state, now = _saved_state(checkpoint), self.args.gradient_accumulation_steps
        if state.get(_ACCUMULATION, now) != now:
            raise ShardcatError(
                f"{checkpoint} made an update of every {state[_ACCUMULATION]} batches, and this "
                f"Trainer of every {now}. Resume with the same gradient_accumulation_steps, and "
                "change the batch size with the Loader's set_batch_size."
            )
        manifest = self._loader._cursor.refresh().manifest
        if self.args.max_steps <= 0 and planned_after(state, manifest) is not None:
            raise UsageError(
                f"num_train_epochs would count the updates of {checkpoint} as if they were of "
                f"{manifest.path}, and stop early. Give max_steps: those so far, and "
                f"{-(-len(self._loader) // now):,} for each epoch of this manifest."
            )
        if self._loader._cursor.loaded != state:  # Else the user has, and may have moved on.
            self._loader.load_state_dict(state)

    def _restore_what_fits(self, checkpoint: Path) -> None:
        """For `ignore_data_skip`, which keeps at most the epoch and the batch size."""
        self._comes_from_elsewhere = False
        with suppress(ShardcatError):
            state = _saved_state(checkpoint)
            self._comes_from_elsewhere = True
            self._loader.load_state_dict(state)
            self._comes_from_elsewhere = False

    def _used_columns(self, batch: Any, loader: Loader | None = None) -> Any:
        """Like the base class, drop columns that the model does not name, but not a collator's."""
        loader = self._loader if loader is None else loader
        collate_fn = loader._delivery.collate_fn
        has_columns = collate_fn is None or isinstance(collate_fn, TrimPadding | Pad)
        if not (self.args.remove_unused_columns and has_columns and isinstance(batch, Mapping)):
            return batch
        self._set_signature_columns_if_needed()
        used = {*(self._signature_columns or ()), "is_padding"}
        if _packs(loader):
            used |= {*_BOUNDARIES} if _takes_any_keyword(self.model) else set()
        elif self.model_accepts_loss_kwargs:
            used |= {*FLASH_KEYS}
        return {name: column for name, column in batch.items() if name in used}


def _packs(loader: Loader) -> bool:
    return isinstance(loader._cursor.refresh().options.batching, Pack)


def _takes_any_keyword(model: Any) -> bool:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # Under PEFT.
    return any(
        p.kind is p.VAR_KEYWORD for p in inspect.signature(inner.forward).parameters.values()
    )


def _refuse_other_settings(args: Any, loader: Loader) -> None:
    """The Loader makes the batches, so the Trainer's settings for them must agree or be unset."""
    options, usual = loader._cursor.refresh().options, transformers.TrainingArguments
    sizes = {size / loader._cursor.ranks for size in options.sizes}
    sizes |= {size / max(args.n_gpu, 1) for size in sizes}  # DataParallel splits a batch.
    order = "random" if options.shuffle else "sequential"
    for name, agreeing, own, value in (
        (
            "per_device_train_batch_size",
            {*sizes, getattr(args, "_loaders_batch_size", None)},
            "batch_size",
            loader.batch_size,
        ),
        ("data_seed", {options.seed}, "seed", options.seed),
        ("dataloader_drop_last", {options.drop_last}, "drop_last", options.drop_last),
        (
            "train_sampling_strategy",
            {order},
            "shuffle and batching",
            (options.shuffle, options.batching),
        ),
    ):
        if (given := getattr(args, name)) not in {getattr(usual, name), *agreeing}:
            raise UsageError(
                f"{name} is {given!r}, but the Loader makes the batches, with {own} = {value!r}. "
                f"Leave out {name}, and give the Loader what you want."
            )


def _saved_state(checkpoint: Path) -> Any:
    try:
        return json.loads((checkpoint / STATE_FILE).read_text())
    except (OSError, ValueError) as error:
        raise ShardcatError(
            f"{checkpoint} has no loader state to resume from ({error}). Name a checkpoint of "
            "this Trainer, or set ignore_data_skip=True to start the epoch afresh."
        ) from error


class _Sized:
    """A loader as it was for an epoch of so many steps."""

    def __init__(self, loader: Loader, steps: int) -> None:
        self.dataset, self._steps = loader.dataset, steps

    def __len__(self) -> int:
        return self._steps


class _Update:
    """The update under way. The Trainer draws all its batches before it trains on any."""

    def __init__(self) -> None:
        self.state_before: dict[str, Any] | None = None
        """The Loader's. A checkpoint from within the update has the weights from before it too."""
        self.are_padding: deque[bool] = deque()
        """For each batch that is yet to be trained on, whether it only repeats a row."""


class _Progress(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, loader: Loader, update: _Update) -> None:
        self._cursor, self._update = loader._cursor, update

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.max_steps <= 0 and _leaves_schedule(args, self._cursor.refresh().options):
            raise UsageError(
                "num_train_epochs plans the learning rate and the last step from one epoch's "
                "length, which the new batch size changes. Give max_steps instead: it has "
                f"planned {state.max_steps:,}."
            )

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._update.are_padding:
            self._update.are_padding.popleft()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        cursor, self._update.state_before = self._cursor, None
        state.epoch = cursor.epoch + cursor.step / cursor.steps_in_epoch
        self._update.are_padding.clear()


def _leaves_schedule(args: Any, options: Options) -> bool:
    """A constant rate fits shorter epochs, but the Trainer would stop early in longer ones."""
    first, *later = options.sizes
    is_constant = args.lr_scheduler_type in ("constant", "constant_with_warmup")
    return any(size < first if is_constant else size != first for size in later)

"""The Hugging Face Trainer, fed by a Loader. Only this module needs transformers."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from loaders.collate import TrimPadding
from loaders.errors import ShardcatError, UsageError
from loaders.loader import Loader

__all__ = ["Trainer"]

_STATE_FILE = "loader_state.json"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose `train_dataset` is a `loaders.Loader`.

    The Loader alone decides the order, batch size, collation and workers. Each checkpoint holds
    its state, so resuming reads no batch twice. Evaluation is as in the base class.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise ShardcatError(
                f"The Trainer of transformers {transformers.__version__} cannot resume a Loader. "
                'Upgrade it: pip install "transformers[torch]>=5.25"'
            )
        super().__init__(*args, **kwargs)
        if self.train_dataset is None:
            return
        loader = self._loader
        if kwargs.get("data_collator") is not None and loader._collate_fn is None:
            raise UsageError(
                "data_collator would not see the training batches, which the Loader makes. "
                "Give it to the Loader too, as collate_fn."
            )
        if self.args.auto_find_batch_size:
            raise UsageError("auto_find_batch_size cannot change a Loader's batches. Turn it off.")
        # The logs and DeepSpeed's "auto" settings read these.
        self.args.per_device_train_batch_size = self._train_batch_size = loader.batch_size

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint and not self.args.ignore_data_skip:
            self._restore(Path(str(checkpoint)))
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
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The Loader as it is: `train` has moved it past those batches."""
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(map(self._used_columns, epoch_iterator), *args, **kwargs)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Loader):
            raise UsageError("The Trainer batches evaluation itself. Give it a ManifestDataset.")
        return super()._get_dataloader(dataset, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        # First, so that a checkpoint is never complete, or pushed to a hub, without it.
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            state = self._loader.state_dict() | self._position(step)
            (folder / _STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)

    @property
    def _loader(self) -> Loader:
        loader: object = self.train_dataset
        if not isinstance(loader, Loader):
            raise UsageError(f"train_dataset is a {type(loader).__name__}. Give a loaders.Loader.")
        return loader

    def _position(self, global_step: int) -> dict[str, int]:
        """The place after so many updates. The Loader may be further on, in the next update."""
        per_update = self.args.gradient_accumulation_steps
        epoch, updates = divmod(global_step, max(1, -(-len(self._loader) // per_update)))
        return {"epoch": epoch, "step": updates * per_update}

    def _restore(self, checkpoint: Path) -> None:
        try:
            state = json.loads((checkpoint / _STATE_FILE).read_text())
            updates = json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]
        except (OSError, ValueError) as error:
            raise ShardcatError(
                f"{checkpoint} has no loader state to resume from ({error}). Name a checkpoint of "
                "this Trainer, or set ignore_data_skip=True to start the epoch afresh."
            ) from error
        self._loader.load_state_dict(state)
        counted = self._position(updates)
        if state | counted != state:
            raise ShardcatError(
                f"{checkpoint} is at batch {state['step']:,} of epoch {state['epoch']}, but the "
                f"Trainer would go on from batch {counted['step']:,} of epoch {counted['epoch']}. "
                "Resume with the same gradient_accumulation_steps."
            )

    def _used_columns(self, batch: Any) -> Any:
        """Like the base class, drop columns that the model does not name, but not a collator's."""
        collate_fn = self._loader._collate_fn
        has_columns = collate_fn is None or isinstance(collate_fn, TrimPadding)
        if not (self.args.remove_unused_columns and has_columns and isinstance(batch, Mapping)):
            return batch
        self._set_signature_columns_if_needed()
        used = self._signature_columns or ()
        return {name: column for name, column in batch.items() if name in used}

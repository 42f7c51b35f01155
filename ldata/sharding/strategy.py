"""The strategy of `trainer=fsdp`."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins.collectives.torch_collective import default_pg_timeout
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import ModelParallelStrategy, Strategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from ldata.common import ranks
from ldata.common.errors import UserError, check_int
from ldata.common.files import remove_whole
from ldata.datamodule.lightning_internals import join_process_group
from ldata.modeling.deferred import computed
from ldata.modeling.models import loading_onto
from ldata.modeling.saving import saving_in_pieces
from ldata.sharding.checkpoints import Saving, ShardWriter, read_deferred, sharded_like
from ldata.sharding.sharded_model import ShardedModel, sharded_model_of


class ShardedStrategy(ModelParallelStrategy):
    """Trains an objective with PyTorch's FSDP2, so that each rank keeps a part of the weights and of the optimiser.

    The result is that of one process. Ranks may run the model unequally often, as under DDP. Build the objective within
    `trainer.init_module()`, and no rank ever holds all of its weights.

    Args:
        shards: Over how many ranks one copy of the model is spread: "all", those of a "node", or a number. With fewer
            than all, the copies add up their gradients as under DDP.
        process_group_backend, timeout: As for Lightning's strategies.
    """

    def __init__(
        self,
        shards: int | str = "all",
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        if shards not in ("all", "node"):
            check_int("trainer.strategy.shards, unless all or node,", shards)
        super().__init__(tensor_parallel_size=1, process_group_backend=process_group_backend, timeout=timeout)
        self.__shards = shards
        self.__model: ShardedModel | None = None
        self.__writer: ShardWriter | None = None
        self.__is_within_step = False

    @property
    def shard_count(self) -> int:
        """The ranks over which one copy of the model is spread."""
        return count_shards(self.__shards, self.num_processes, self.num_nodes)

    @contextmanager
    def whole_model(self, *, keeps_changes: bool = False) -> Iterator[None]:
        """Makes the objective an ordinary module for a while, to export it or to load weights. Every rank must enter.

        Each matrix of a layer is gathered when it is read, also if only one rank reads it.

        Args:
            keeps_changes: Whether what is written to the weights lasts. Then every rank must write the same.
        """
        model = sharded_model_of(self.lightning_module) if self.lightning_module else None
        if model is None:
            yield
            return
        self.wait_for_checkpoint()
        with model.as_ordinary_module(keeps_changes=keeps_changes), saving_in_pieces(model.module):
            yield

    def wait_for_checkpoint(self) -> None:
        """Waits until a checkpoint that is being written in the background is whole."""
        if self.__writer:
            self.__writer.wait()

    # Setting up

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Each rank gets a share of the batch. That is known before the ranks have joined."""
        return {"num_replicas": self.num_nodes * self.num_processes, "rank": self.global_rank}

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """A checkpoint's weights are put in place before they are sharded."""
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        """The optimiser's state comes through `load_optimizer_state_dict`."""
        return True

    def setup_environment(self) -> None:
        join_process_group(self)
        if self._device_mesh is None:
            shards = self.shard_count
            shape = (
                {"shard": shards} if shards == self.world_size else {"copy": self.world_size // shards, "shard": shards}
            )
            self._device_mesh = init_device_mesh(
                self.root_device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)
            )
            self.__writer = ShardWriter(is_on_host=self.root_device.type == "cpu")

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with loading_onto(self.root_device, defers_layers=True):
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module: Any = self.lightning_module
        self.__model = sharded_model_of(module)
        if self.__model is None:
            self.precision_plugin.convert_module(module).to(self.root_device)
            # Autocast would keep a cast copy of every layer for the backward pass. Gathering in its type halves the
            # traffic too.
            dtype = torch.bfloat16 if trainer.precision == "bf16-mixed" else None
            self.__model = ShardedModel(module, self.device_mesh, dtype)
        ranks.precede_collectives_with(self.__model.meet)
        if trainer.state.fn == "fit":
            self.__sharded.shard_root()
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self.__sharded.gather_root()

    def teardown(self) -> None:
        super().teardown()
        self.wait_for_checkpoint()

    @property
    def __sharded(self) -> ShardedModel:
        assert self.__model is not None
        return self.__model

    # A step

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.__sharded.gather_root()
        self.__is_within_step = True
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self.__is_within_step = False

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self.__sharded.gather_root()
        return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        self.__sharded.gather_root()
        return super().test_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        module, precision = self.lightning_module, self.precision_plugin
        assert module is not None
        closure_loss = precision.pre_backward(closure_loss, module)
        self.__sharded.backward(
            closure_loss, lambda total: precision.backward(total, module, optimizer, *args, **kwargs)
        )
        if not self.__is_within_step:  # so it is the last term, which `training_step` has returned
            self.__sharded.finish_gradients()
            if self.__writer:
                self.__writer.release_shards()
        return precision.post_backward(closure_loss, module)

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, *args, **kwargs)
        optimizer.zero_grad()  # now, which leaves their memory to a validation or a checkpoint
        self.__sharded.gather_root()
        return result

    # Collective calls, before which a rank helps those that are still running the model

    def barrier(self, name: str | None = None) -> None:
        ranks.meet()
        super().barrier(name)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        ranks.meet()
        return super().broadcast(obj, src)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        ranks.meet()
        return super().reduce(*args, **kwargs)

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        ranks.meet()
        return super().all_gather(*args, **kwargs)

    # Checkpoints. They have the keys of one process's, so that either resumes as the other.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.__sharded.meet()
        self.__sharded.shard_root()
        return self.__sharded.module.state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        assert self.__writer is not None
        if "://" in str(filepath):
            raise UserError(f"A sharded checkpoint cannot go to a URL such as {filepath}. Give a shared folder.")
        self.__writer.write(checkpoint, Path(self.broadcast(filepath)), storage_options or Saving())
        self.__sharded.gather_root()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            remove_whole(Path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self.wait_for_checkpoint()
        return read_deferred(Path(checkpoint_path))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        with self.whole_model(keeps_changes=True):
            self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = {
                index: {name: _state_for(weights[index], value) for name, value in of_weight.items()}
                for index, of_weight in saved["state"].items()
            }
            optimizer.load_state_dict(saved | {"state": state})


def whole_model(strategy: Strategy, *, keeps_changes: bool = False) -> AbstractContextManager[None]:
    """Is `ShardedStrategy.whole_model`, and does nothing under any other strategy."""
    return strategy.whole_model(keeps_changes=keeps_changes) if isinstance(strategy, ShardedStrategy) else nullcontext()


def count_shards(setting: int | str, ranks_per_node: int, nodes: int) -> int:
    """Returns the number that `trainer.strategy.shards` stands for."""
    world_size = ranks_per_node * nodes
    shards = int({"all": world_size, "node": ranks_per_node}.get(str(setting), setting))
    if world_size % shards:
        raise UserError(f"trainer.strategy.shards={shards} does not divide the {world_size} ranks. Set it to all.")
    return shards


def _state_for(weight: Tensor, saved: Any) -> Any:
    """Returns a part of an optimiser's state, sharded as its weight is if it has that weight's shape."""
    if isinstance(weight, DTensor) and isinstance(saved, Tensor) and saved.shape == weight.shape:
        return sharded_like(weight, saved)
    return computed(saved)

"""The settings of `data/sampler=clustered`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ldata import Pretrained, SameTaskSampler, Task, UserError, hook
from ldata.common import MAY_CHANGE, check_flag, check_int
from ldata.recipes.embed_same_task.tasks import EmbedKind
from ldata.sampling import TaskRows

_LARGEST_DEFAULT_CLUSTER = 64  # the largest that has been measured


@dataclass(frozen=True, kw_only=True)
class ClusteredSampler(SameTaskSampler):
    """Makes each training batch of an embedder from a few clusters of similar rows.

    An epoch has the rows, and each step the task and the size, that it has under `SameTaskSampler`. A task without
    in-batch negatives keeps its random batches.

    Args:
        cluster_size: Rows in a cluster. A batch has as many clusters as fill it. By default it is half a batch, and at
            most 64.
        model: The model whose embeddings say which rows are similar. It is a name, or a mapping of `name`, `revision`,
            `trust_remote_code` and `from_pretrained`. By default it is the one that lies with the tokenizer.
        refresh: Whether the model that is being trained takes that one's place from the second epoch on.
        window: A larger task is clustered in random parts of at most this many rows, which bounds the memory.
        output_dir: The run's folder, in which each epoch's batches are kept.
    """

    cluster_size: int | None = None
    model: str | Mapping[str, Any] | None = None
    refresh: bool = False
    window: int = 1 << 17
    output_dir: str | os.PathLike[str] | None = field(default=None, metadata=MAY_CHANGE)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("data.sampler.cluster_size", self.cluster_size, 2, optional=True)
        check_int("data.sampler.window", self.window, 2 * self.batch_size)
        check_flag("data.sampler.refresh", self.refresh)
        if self.model is not None:
            Pretrained.of(self.model, "data.sampler.model")  # which checks it

    @hook
    def group_tasks(self, tasks: TaskRows) -> list[list[Task]]:
        if not all(isinstance(task.kind, EmbedKind) for task in tasks):
            raise UserError("data/sampler=clustered is for +data=embed_same_task. Choose another sampler.")
        return super().group_tasks(tasks)


def rows_in_cluster(sampler: ClusteredSampler, batch_size: int) -> int:
    """Returns the size of the clusters in a task with that batch size."""
    default = min(max(math.ceil(batch_size / 2), 2), _LARGEST_DEFAULT_CLUSTER)
    return min(sampler.cluster_size or default, batch_size)


def describe_clustering(sampler: ClusteredSampler) -> str:
    """Returns a line for the summary."""
    model = "the base model" if sampler.model is None else Pretrained.of(sampler.model)
    later = ", and after the first epoch by the model in training" if sampler.refresh else ""
    rows = rows_in_cluster(sampler, sampler.batch_size)
    return f"Batches are made of clusters of {rows} rows, grouped by {model}{later}"

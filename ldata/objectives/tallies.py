"""What an objective adds up over steps and replicas: its metrics, and the rows that it has seen of each source."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ldata.common.errors import UserError
from ldata.common.replicas import Replicas
from ldata.modeling.devices import to_device
from ldata.pipeline.pipeline import Pipeline

_MOST_SOURCES_LOGGED = 100


class MetricTotals:
    """The sum and the count of each metric over an evaluation, on the device.

    They are reduced once, at the end. Lightning's own weighted mean is wrong when counts differ between ranks.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._indices = {name: index for index, name in enumerate(names)}
        dtype = torch.float32 if device.type == "mps" else torch.float64  # Apple GPUs have no float64
        self._totals = torch.zeros(len(self._indices) + 1, 2, dtype=dtype, device=device)  # the last counts rows

    def add_rows(self, count: Tensor) -> None:
        self._totals[-1] += count

    def add(self, metrics: Mapping[str, Sequence[Tensor | float]]) -> None:
        """Adds a (sum, count) for some of the metrics."""
        for name, sum_and_count in metrics.items():
            if name not in self._indices:
                raise UserError(f"The objective measured {name!r}, which its metric_names lacks. Add it there.")
            parts = [torch.as_tensor(part, dtype=self._totals.dtype).to(self._totals.device) for part in sum_and_count]
            self._totals[self._indices[name]] += torch.stack(parts)

    def means(self, replicas: Replicas) -> tuple[dict[str, float], float]:
        """Returns the mean of each metric that anything has counted for, and the number of rows, over all replicas."""
        *totals, (rows, _) = replicas.sum(self._totals).tolist()
        return {name: total / count for name, (total, count) in zip(self._indices, totals, strict=True) if count}, rows


class RowsSeen:
    """How many training rows each source of the mixture has given so far.

    Args:
        before: The counts of a checkpoint, by source.
    """

    def __init__(self, before: Mapping[str, int] | None = None) -> None:
        self._before = before or {}
        self._sources: list[str] = []
        self._counts = torch.zeros(0, dtype=torch.int64)

    def start(self, pipeline: Pipeline, device: torch.device) -> None:
        self._sources = list(dict.fromkeys(task.source for task in pipeline.prepared.rows("train")))
        self._counts = torch.tensor([self._before.get(source, 0) for source in self._sources], device=device)

    def add_step(self, pipeline: Pipeline, global_step: int, replicas: Replicas) -> dict[str, Tensor]:
        """Counts a step's rows, and returns each source's share of all so far. A single source has none to log."""
        if not 1 < len(self._sources) <= _MOST_SOURCES_LOGGED:
            return {}
        by_source = pipeline.rows_by_source(global_step, replicas)
        added = to_device(torch.tensor([by_source[source] for source in self._sources]), self._counts.device)
        self._counts = self._counts + replicas.sum(added)
        return dict(zip(self._sources, self._counts / self._counts.sum(), strict=True))

    def for_checkpoint(self) -> Mapping[str, int]:
        counts = {source: count for source, count in zip(self._sources, self._counts.tolist(), strict=True) if count}
        return counts or self._before

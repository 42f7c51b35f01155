"""What the pipeline needs of a data module, and what the data module's hooks return to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ldata.common.ragged import Array
from ldata.common.split_names import SPLITS
from ldata.pipeline.prepared import Prepared
from ldata.sampling.plan import BasePlan, Plan
from ldata.sampling.rows import Rows
from ldata.sampling.samplers import Sampler
from ldata.sampling.splits import Split
from ldata.sampling.tasks import Task, TaskOptions, TaskRows
from ldata.store import input_format
from ldata.store.store import Store


@dataclass(frozen=True, kw_only=True)
class RecipeSettings:
    """The result of `DataModule.recipe_settings`.

    Attributes:
        encoding: JSON values for the options that decide what is stored, by the name under which a message should
            show them, such as "data.max_length". When one changes, the data is prepared again.
        template: The options under `data` that are part of a trained model. `ldata.evaluate` warns if an export was
            trained with others.
        origins: Lines that say which settings come from the base model. Every command that runs the model shows them.
        version_in_store_key: Whether the encoding's version is a part of the store's key. It need not be if all that
            differs between versions shows in `encoding`, the tokenizer or the inputs. They then share what is the same.
    """

    encoding: Mapping[str, Any] = field(default_factory=dict)
    template: Mapping[str, Any] = field(default_factory=dict)
    origins: Sequence[str] = ()
    version_in_store_key: bool = True


@dataclass(frozen=True, kw_only=True)
class EvaluationSpec:
    """The result of `DataModule.evaluation_spec`.

    Attributes:
        generates: Whether test batches are prompts to generate from. Without test rows, `ldata.evaluate` then takes
            the validation rows for them.
        max_test_rows: The test loader has only the first so many rows.
        has_own_sets: Whether the objective scores data beside the source's. It then validates even without validation
            rows, and `ldata.evaluate` does not read the source.
        loader_splits: The split that each loader reads. By default each reads its own.
        train_split_option: The option that chooses the training loader's split, for messages.
    """

    generates: bool = False
    max_test_rows: int | None = None
    has_own_sets: bool = False
    loader_splits: Mapping[str, str] = field(default_factory=lambda: {split: split for split in SPLITS})
    train_split_option: str = "loader_splits"


@dataclass(frozen=True)
class Summary:
    """The result of `DataModule.describe_report`: what a recipe adds to the summary before step 0.

    Attributes:
        lines: They follow the counts of rows.
        task_columns: For further keys of each task in the report, their headings in the table of tasks.
        unit: What batches are made of.
    """

    lines: Sequence[str] = ()
    task_columns: Mapping[str, str] = field(default_factory=dict)
    unit: str = "rows"


class Recipe(input_format.Recipe, Protocol):
    """The options and hooks that a pipeline is built from. `DataModule` has them, and explains each."""

    split: Split
    sampler: Sampler
    collator: Any
    seed: int
    max_example_num_per_dataset: int | None
    cache_dir: Path

    def encoding_settings(self) -> dict[str, Any]: ...
    def encoding_versions(self) -> Sequence[int]: ...
    def recipe_settings(self) -> RecipeSettings: ...
    def checkpoint_settings(self, settings: dict[str, Any]) -> dict[str, Any]: ...
    def evaluation_spec(self) -> EvaluationSpec: ...
    def task_options_type(self) -> type[TaskOptions]: ...
    def make_tasks(self, store: Store, options: Mapping[str, Any]) -> list[Task]: ...
    def batch_context(self, prepared: Prepared) -> Any: ...
    def plan(self, split: str, tasks: TaskRows) -> Plan: ...
    def check_plans(self, prepared: Prepared, plans: Mapping[str, BasePlan]) -> None: ...
    def row_costs(self, rows: Rows) -> Array | None: ...

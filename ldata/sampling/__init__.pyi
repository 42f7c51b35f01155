from .plan import PlannedBatch as PlannedBatch
from .split_rows import SplitRows as SplitRows
from .tasks import TaskOptions as TaskOptions
from .tasks import TaskRows as TaskRows

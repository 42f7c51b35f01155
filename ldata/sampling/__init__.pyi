from .plan import PlannedBatch as PlannedBatch
from .tasks import TaskOptions as TaskOptions
from .tasks import TaskRows as TaskRows

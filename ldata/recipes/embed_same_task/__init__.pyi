from .collator import Examples as Examples
from .graded_losses import Pairs as Pairs
from .losses import Groups as Groups
from .losses import Rivals as Rivals
from .losses import Scores as Scores
from .tasks import EmbedKind as EmbedKind

from .base import Collator as Collator
from .corpus import chunking_of as chunking_of
from .corpus import padded_texts as padded_texts
from .views import RowView as RowView
from .views import TextView as TextView
from .views import target_view as target_view
from .views import view_any as view_any

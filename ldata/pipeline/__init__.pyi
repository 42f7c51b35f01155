from .counts import count_chunks as count_chunks
from .counts import describe_chunks as describe_chunks
from .counts import warn_about_spelled_tokens as warn_about_spelled_tokens
from .counts import warn_about_unknown_tokens as warn_about_unknown_tokens
from .pipeline import Pipeline as Pipeline

"""`+data=summarize`: summarisation with fixed-length contexts and references, as in arXiv:2009.01325."""

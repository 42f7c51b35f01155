"""One package per training job: its records, data module, collator and objective."""

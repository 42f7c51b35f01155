"""Loading Hugging Face models, and running them in micro-batches without padding."""

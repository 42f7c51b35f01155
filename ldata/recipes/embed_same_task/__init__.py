"""Contrastive embedder training on batches drawn from one task, with in-context examples."""

"""Scoring an embedder against whole corpora."""

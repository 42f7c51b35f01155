"""Prepared data: tokenised once, kept in Arrow shards, read through memory maps."""

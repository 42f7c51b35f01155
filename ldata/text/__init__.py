"""Tokenising and padding."""

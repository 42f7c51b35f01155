"""Joins source, store, split and plan. It knows neither Lightning nor Hydra."""

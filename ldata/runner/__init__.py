"""Carries out the commands: reads Hydra's configs, builds and runs the trainer, and writes outputs and reports."""

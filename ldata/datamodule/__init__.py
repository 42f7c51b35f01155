"""The hooks that a recipe's data module overrides, and the loader that serves its batches to Lightning."""

"""The `LightningModule`s that a recipe's objective is built on."""

"""What the commands do: Hydra's configs, callbacks, clusters, outputs and reports."""

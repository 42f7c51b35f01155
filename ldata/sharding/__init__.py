"""Shards an objective's weights over the ranks with PyTorch's FSDP2."""

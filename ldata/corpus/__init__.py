"""Plain text in chunks: the store that the masked pre-training recipes share."""

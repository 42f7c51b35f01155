"""`+data=retromae`: masked auto-encoder pre-training for retrieval."""

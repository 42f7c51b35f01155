"""What a data module says about its data."""

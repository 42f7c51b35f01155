"""What all other packages need: errors, files, hashing, ragged arrays, randomness and ranks."""

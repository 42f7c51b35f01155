"""Where rows come from: JSON Lines files, saved datasets and the Hugging Face Hub."""

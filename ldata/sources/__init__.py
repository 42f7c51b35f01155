"""Where rows come from: JSON and text files, saved datasets and the Hugging Face Hub."""

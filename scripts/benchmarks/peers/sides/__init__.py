"""What is timed. Each module runs in its library's environment, and each side is a function from a `Job` to figures."""

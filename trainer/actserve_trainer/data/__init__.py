"""Experience as tensors, and the arithmetic on it that needs no network."""

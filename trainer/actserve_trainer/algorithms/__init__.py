"""What learns from experience. Each algorithm owns its networks, its whole loss and its optimisers."""

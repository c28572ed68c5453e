"""One module per command. Each is imported only when its command runs, and imports its extra inside `needs`."""

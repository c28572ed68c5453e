"""The networks, as ordinary torch modules, and their export."""

"""Settings, and where they come from. The command line builds its flags from them, so nothing here imports torch."""

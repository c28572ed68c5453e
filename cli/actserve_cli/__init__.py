"""The `actserve` command, and all that a person sees."""

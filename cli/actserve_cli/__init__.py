"""The `actserve` command: its options, and everything that it prints or plots."""

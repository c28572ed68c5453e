"""Importing history from CSV, Parquet and Minari into a decision log."""

"""Importing history from CSV, Parquet and Minari into a decision log."""

from actserve_evaluation.history.columns import Columns
from actserve_evaluation.history.importing import import_history
from actserve_evaluation.history.writing import Imported

__all__ = ["Columns", "Imported", "import_history"]

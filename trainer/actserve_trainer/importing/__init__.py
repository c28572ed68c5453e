"""Publishes policies that were trained elsewhere."""

from actserve_trainer.importing.publishing import Imported, import_policy

__all__ = ["Imported", "import_policy"]

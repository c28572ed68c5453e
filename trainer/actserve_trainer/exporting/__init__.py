"""Writes a policy as one ONNX file that gives the server's actions by itself."""

from actserve_trainer.exporting.files import Exported, export_policy

__all__ = ["Exported", "export_policy"]

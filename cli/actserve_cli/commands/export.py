"""`actserve export NAME --out FILE`."""

from pathlib import Path
from typing import Annotated

from actserve_cli import terminal
from actserve_cli.extras import needs
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.results import result

with needs("trainer"):
    from actserve_trainer.exporting import export_policy
    from actserve_trainer.exporting.ports import Port


def export(
    policy: Annotated[str, FLAG_ONLY],
    /,
    *,
    out: Annotated[Path, FLAG_ONLY],
    models: Models = DEFAULT_MODELS,
    minimal: bool = False,
    json: Json = False,
) -> int:
    """Write one ONNX file that gives a policy's actions with no server.

    Parameters
    ----------
    policy
        NAME for the live version, or NAME@VERSION.
    out
        The file to write, such as policy.onnx. One that exists is replaced.
    minimal
        Leave out the optional inputs, which some runtimes lack. The file then gives only greedy actions.
    """
    terminal.show_logs()
    with result(json) as fields:
        exported = export_policy(policy, out, models=models, minimal=minimal)
        terminal.out.print(terminal.one_line(f"exported {exported.name}@{exported.version} to {out}"))
        for verb, ports in (("takes", exported.inputs), ("gives", exported.outputs)):
            for port in ports:
                terminal.out.print(f"  {verb} {terminal.one_line(port.name)}: {port}")
        fields |= {"policy": exported.name, "version": exported.version, "digest": exported.digest, "file": str(out)}
        fields |= {"inputs": _records(exported.inputs), "outputs": _records(exported.outputs)}
    return 0


def _records(ports: list[Port]) -> list[dict[str, object]]:
    return [
        {"name": port.name, "dtype": port.dtype.name, "shape": port.shape, "optional": port.optional} for port in ports
    ]

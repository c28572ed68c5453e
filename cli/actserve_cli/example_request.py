"""A call that a policy answers, to copy into a shell or into a client in another language."""

import os
import shlex
from typing import Any

from google.protobuf.json_format import MessageToDict

from actserve.v1 import policy_pb2 as pb
from actserve_cli.connection import Connection
from actserve_policy.description import PolicyInfo
from actserve_policy.wire import encode_info

_LONGEST_ARGUMENT = 100_000  # Linux passes 128 KiB to a program


def example_request(info: PolicyInfo, version: int | None) -> dict[str, Any]:
    """A `PredictActionRequest` in protobuf's JSON form, with an observation from a real episode."""
    encoded = encode_info(info)
    request = pb.PredictActionRequest(
        policy=info.name, version=version or 0, observation=encoded.example_observation, mask=encoded.example_mask
    )
    if info.state:
        request.state = b""
    return MessageToDict(request)


def grpcurl_command(request: str, connection: Connection) -> str:
    """The command reads the token from its file or variable, so the output never contains it."""
    security = {
        "-cacert": connection.tls_ca,
        "-servername": connection.tls_server_name,
        "-cert": connection.client_cert,
        "-key": connection.client_key,
    }
    flags = [word for flag, value in security.items() if value for word in (flag, str(value))]
    command = shlex.join(["grpcurl", *(flags if flags or connection.tls else ["-plaintext"])])
    if connection.token_file:
        # tr drops byte order marks and carriage returns, and grep skips blank lines and comments.
        first_token = rf"tr -dc '\n[:graph:]' < {shlex.quote(str(connection.token_file))} | grep -m 1 '^[^#]'"
        command += f' -H "authorization: Bearer $({first_token})"'
    elif os.environ.get("ACTSERVE_TOKEN"):
        command += ' -H "authorization: Bearer $ACTSERVE_TOKEN"'
    place = shlex.join([connection.target.split(",")[0], "actserve.v1.PolicyService/PredictAction"])
    if len(request) > _LONGEST_ARGUMENT:
        return f"printf %s {shlex.quote(request)} | {command} -d @ {place}"
    return f"{command} -d {shlex.quote(request)} {place}"

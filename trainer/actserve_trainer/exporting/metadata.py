"""What an exported file says about itself."""

import json
from collections.abc import Mapping

from actserve_policy.description import Description
from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.local import LocalPolicy
from actserve_policy.records import parse_record
from actserve_policy.wire_spaces import space_to_json

KEY = "actserve"
"""Its value is the policy's description as JSON, with a `format`."""

_FORMAT = 1
# An environment's arguments may be secret, and a score means nothing without its environment.
_DESCRIBED = set(Description.model_fields) - {"env", "score"}


def metadata_of(policy: LocalPolicy) -> dict[str, str]:
    info = policy.info
    return {
        "name": info.name,
        "version": str(info.version),
        "digest": policy.digest,
        "observation_space": json.dumps(space_to_json(info.observation_space)),
        "action_space": json.dumps(space_to_json(info.action_space)),
        KEY: json.dumps({"format": _FORMAT} | info.model_dump(mode="json", include=_DESCRIBED)),
    }


def description_in(metadata: Mapping[str, str], file: str) -> Description:
    try:
        return parse_record(f"the metadata of {file}", metadata[KEY].encode(), Description, _FORMAT)
    except BrokenBundle as error:
        raise InvalidInput(str(error)) from None

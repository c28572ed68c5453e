"""The process that merges a server's log. It prints a line of JSON for each policy, and ends if the server does."""

import contextlib
import json
import os
import sys
import threading
from datetime import datetime
from pathlib import Path

from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.tidying import Tidied, merge_log
from actserve_policy.errors import ActserveError

_NICENESS = 10


def main(work: dict[str, str], policies: list[str]) -> None:
    threading.Thread(target=_end_with_server, daemon=True).start()
    if os.name == "posix":
        os.nice(_NICENESS)
    with contextlib.suppress(OSError):  # only Linux has it
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this goes before the server
    since = datetime.fromisoformat(work["since"]) if work["since"] else None
    before = datetime.fromisoformat(work["before"])
    for policy in policies:
        try:
            tidied = merge_log(DecisionLog(work["location"], policy), since, before, give_way=True)
        except ActserveError as error:
            tidied = Tidied(replaced=0, written=0, problems=[str(error)])
        print(json.dumps({"policy": policy} | tidied._asdict()), flush=True)  # noqa: T201


def _end_with_server() -> None:
    """The server holds the other end of stdin, and writes nothing. A merger may stop at any moment."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])

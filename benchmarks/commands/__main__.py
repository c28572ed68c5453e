"""Every command and every public call, at a tenth of a usual input, at that input, and at ten times it.

python -m benchmarks.commands [TEXT...]    only the cases whose names hold one of these
"""

import sys

from benchmarks.commands import calls, command_line, decision_log, history, library, training, whole_runs
from benchmarks.commands.cases import measure

GROUPS = whole_runs, training, command_line, library, calls, decision_log, history
CASES = [case for group in GROUPS for case in group.CASES]

if __name__ == "__main__":
    chosen = [case for case in CASES if any(text in case.name for text in sys.argv[1:] or [""])]
    failed = [case.name for case in chosen if not measure(case)]
    sys.exit(f"failed: {'; '.join(failed)}" if failed else not chosen)

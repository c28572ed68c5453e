"""Runs benchmarks in turn, each in a process of its own, and goes on after one that fails.

python -m benchmarks            the main speeds, within half an hour
python -m benchmarks NAME...    the whole of each
python -m benchmarks all        every one that needs no GPU, which takes many hours
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
SHORT = [
    ["serving"],
    ["a2c_speed", "rate", "lander", "rejax"],
    ["ppo_speed", "lander"],
    ["batched", "rate"],
    ["traffic_learning", "cliff"],
    ["evaluation", "speed", "growth"],
    ["commands", "--help", "the first on a machine", "a later one"],
]


def modules():
    """By a benchmark's name, the module that starts it."""
    files = {path.stem: path for path in FOLDER.glob("[a-z]*.py")}
    files |= {path.parent.name: path for path in FOLDER.glob("*/__main__.py")}
    return {
        name: ".".join(path.relative_to(FOLDER.parent).with_suffix("").parts)
        for name, path in sorted(files.items())
        if 'if __name__ == "__main__":' in path.read_text()
    }


def main(names):
    if names == ["all"]:
        names = [name for name in modules() if not name.endswith("_gpu")]
    if unknown := set(names) - set(modules()):
        return f"there is no benchmark {', '.join(sorted(unknown))}; there are {', '.join(modules())}"
    failed = []
    for name, *parts in [[name] for name in names] or SHORT:
        print("==", name, *parts, flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *parts], cwd=FOLDER.parent).returncode:
            failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""How often the interval of `actserve estimate` holds the truth, and its error beside importance weighting alone.

python -m benchmarks.estimates [LOGS [SEED]]
"""

import sys

from tests.known_values import KINDS, study


def main(logs=1000, seed=0):
    print(f"{logs:,} logs of each kind; errors are root mean squares")
    for kind in KINDS:
        found = study(kind, logs, seed)
        error = found.errors["estimate"]
        print(
            f"{kind}: {found.refused:.1%} refused; the interval holds the truth in {found.covered:.1%}, and that of the"
            f" difference in {found.difference_covered:.1%}; its half-width is {found.half_width / error:.1f} errors;"
            f" the error is {error / found.errors['plain']:.2f} times that of plain weighting, and"
            f" {error / found.errors['self-normalised']:.2f} times that of self-normalised",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

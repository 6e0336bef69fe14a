"""Run the tests in this folder with one new seed after another, until the time is up."""

import argparse
import math
import os
import random
import subprocess
import sys
import time
from pathlib import Path

EFFORT = 14  # times the examples of `make test`, in each round


def minutes(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, got {text}")
    return float(text)


def main():
    parser = argparse.ArgumentParser("make fuzz", description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=minutes, default=5, help="the last round runs to its end")
    parser.add_argument("--seed", type=int, help="of the first round (default: a random one)")
    options, for_pytest = parser.parse_known_args()
    first = seed = random.randrange(1, 10**6) if options.seed is None else options.seed
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, "-qx", *for_pytest]
    started = time.monotonic()
    while seed == first or time.monotonic() - started < 60 * options.minutes:
        print(f"Seed {seed}:", flush=True)
        # A process for each round, so that even a crash of the machine code is reported.
        settings = {"FUZZ_SEED": str(seed), "FUZZ_EFFORT": str(EFFORT)}
        if status := subprocess.run(command, env=os.environ | settings).returncode:
            sys.exit(
                f'It failed with status {status}. To repeat it: make fuzz ARGS="--seed {seed}"'
            )
        seed += 1
    spent = (time.monotonic() - started) / 60
    print(f"No difference in {spent:.1f} minutes, with the seeds {first} to {seed - 1}.")


if __name__ == "__main__":
    main()

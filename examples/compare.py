"""Run an example over the values of one flag and several seeds, and compare how it learns.

    python examples/compare.py ppo --advantages rollout epoch in-loss --seeds 5
    python examples/compare.py dqn --train-freq 1 4 16 --seeds 5 --total-frames 2e4

The flag with several values is compared. The example's other flags go to every run. Started again,
it keeps the finished runs and resumes the others from their checkpoints.
"""

import argparse
import sys

from common.flags import Args, as_flag, fail, path, whole
from comparison.report import write_report
from comparison.runs import Run, run_all
from comparison.variants import digest, group_by_flag, read_variants, say_what_differs


def parse_args() -> tuple[Args, dict[str, list[str]]]:
    """Return this script's own flags, and the example's with their values."""
    parser = argparse.ArgumentParser(
        usage="compare.py EXAMPLE [--flag VALUE ...] [options]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or the example's --seed would be read as --seeds
    )
    parser.error = fail
    add = parser.add_argument
    add("example", help="An example's name, such as ppo, or the path of a script with its flags.")
    add("--seeds", type=whole("seeds"), default=5, help="How many seeds, from 0 up (default: 5).")
    add("--jobs", type=whole("runs"), help="Runs at a time (default: one for each core).")
    add("--ray", metavar="ADDRESS", help="Run on this Ray cluster. 'auto' finds a running one.")
    add(
        "--baseline",
        metavar="COMMAND",
        help="Also run this script, with the flags that have one value. Quote it with any flags "
        "of its own, as in 'ppo --stock' or 'benchmarks/sb3.py ppo'.",
    )
    add("--log-dir", type=path, default="runs/compare", help="The folder (default: runs/compare).")
    args, _ = parser.parse_known_args()
    if args.example != sys.argv[1]:
        fail("name the example first, as in: ppo --lr 1e-3 3e-4")
    if args.ray == "":  # as from an unset shell variable. Ray would start an instance of its own
        fail("--ray needs an address, such as auto")

    # The words that argparse leaves over will not do: "--lr 1 --seeds 1 2" would leave "--lr 1 2".
    flags = group_by_flag(sys.argv[2:])
    for own_flag in map(as_flag, vars(args).keys() - {"example"}):
        if len(flags.pop(own_flag, [])) > 1:
            fail(f"{own_flag} takes one value: --seeds is a count, and --baseline is in quotes")
    return args, flags


def main() -> None:
    args, flags = parse_args()
    flag, variants = read_variants(args.example, flags, args.baseline, args.jobs)
    say_what_differs(flag, variants)
    sys.stdout.flush()

    # Seed by seed, so that the variants share any change in the machine's load.
    runs = [Run(variant, seed, args.log_dir) for seed in range(args.seeds) for variant in variants]
    try:
        args.log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        fail(f"--log-dir {args.log_dir} cannot be written to: {error.strerror}")
    try:
        failures = run_all(runs, args.jobs, args.ray)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)

    results = [run.load() for run in runs if run not in failures]
    if results:
        heading = flag.removeprefix("--") if flag else "script"
        identity = digest(sorted(variant.name for variant in variants))
        folder = args.log_dir / f"{variants[0].script.stem}_by_{heading}_{identity}"
        labels = [variant.label for variant in variants]
        write_report(results, labels, variants[0].title, heading, folder)
    if failures:
        print(f"\n{len(failures)} of {len(runs)} runs failed, and are left out:", file=sys.stderr)
        for run, reason in failures.items():
            print(f"  {run}: {reason}", file=sys.stderr)
        sys.exit("Run the same command to try them again.")


if __name__ == "__main__":
    main()

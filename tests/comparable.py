"""A script for ``compare.py`` that trains nothing, and so starts without importing torch.

Its returns are worked out from its flags. Each run that starts adds a line to the file that
``STARTED`` names. While the file that ``HOLD`` names exists, the runs of seed 1 wait.
"""

import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from common.flags import RunParser, whole
from common.folders import new_run
from common.results import Clock, describe, write_result

parser = RunParser(__doc__, total_frames=100, validate_every=100, lr=0.1, gamma=0.9)
parser.add("--level", "The return of seed 0", type=whole(), default=1)
args = parser.parse_args()
args.description = describe(args)
if args.dry_run:
    print(json.dumps(args.description | {"needs": {}, "notes": {}}))
    sys.exit()

with open(os.environ["STARTED"], "a") as started:
    started.write(f"{args.level} {args.seed} {os.environ.get('RAY_JOB_ID', '')}".strip() + "\n")
args.run_dir = new_run(args, "run")
while args.seed == 1 and Path(os.environ["HOLD"]).exists():
    time.sleep(0.02)
if (args.level, args.seed) == (13, 0):
    raise RuntimeError("the loss is NaN")

score = args.level + args.seed
clock = Clock(args.run_dir, args.total_frames)
clock.tick(args.total_frames)
write_result(args, clock, [args.total_frames], [score], last_return=score, best_return=2 * score)

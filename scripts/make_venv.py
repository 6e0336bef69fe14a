"""Create a virtual environment that reuses this interpreter's torch, if it has one.

``--system-site-packages`` would miss a torch that is itself in a virtual environment. pip never
changes packages outside the new environment, so the user's own installation stays as it is.
"""

import importlib.util
import sys
import sysconfig
import venv
from pathlib import Path


def main(target: str) -> None:
    venv.create(target, with_pip=True, symlinks=True)
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        theirs = Path(torch.origin).parents[1]
        ours = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": target}))
        (ours / "existing_torch.pth").write_text(f"{theirs}\n")
        print(f"Reusing the torch in {theirs}")


if __name__ == "__main__":
    main(sys.argv[1])

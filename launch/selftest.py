"""This script is `megarl selftest` in the form that torchrun starts.

torchrun --nproc_per_node N launch/selftest.py [key=value ...]
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from megarl.__main__ import main

    main(["selftest", *sys.argv[1:]])

"""This script is `megarl train` in the form that torchrun starts.

torchrun --nproc_per_node N launch/train.py [--config FILE_OR_NAME] [key=value ...]
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from megarl.__main__ import main

    main(["train", *sys.argv[1:]])

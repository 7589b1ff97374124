"""`python -m megarl`, the same as the `megarl` command."""

from megarl.cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    main()

"""`python -m gravity` is the `gravity` command."""

from gravity.cli import main

if __name__ == "__main__":
    main()

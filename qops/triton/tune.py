"""The command `python -m qops.triton.tune`."""

from qops.triton.tools.tune import main

if __name__ == "__main__":
    main()

"""The command `python -m qops.triton.report`."""

from qops.triton.tools.report import main

if __name__ == "__main__":
    main()

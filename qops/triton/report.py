"""`python -m qops.triton.report` is another name for `qops report`."""

from qops.triton.tools.report import main

if __name__ == "__main__":
    main()

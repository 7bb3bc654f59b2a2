"""`python -m qops.triton.tune` is another name for `qops tune`."""

from qops.triton.tools.tune import main

if __name__ == "__main__":
    main()

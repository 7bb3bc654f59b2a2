import sys

from qops.command import main

sys.exit(main())

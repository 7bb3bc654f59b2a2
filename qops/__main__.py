import argparse
import sys

from qops import doctor

parser = argparse.ArgumentParser(prog="python -m qops")
parser.add_subparsers(required=True).add_parser(
    "doctor", description=doctor.__doc__, help=doctor.__doc__
)
parser.parse_args()
sys.exit(doctor.main())

"""Turns a float model into a q/dq graph whose chains the backend can fuse."""

from qops.quantizer.accuracy import compare
from qops.quantizer.annotate import QopsQuantizer
from qops.quantizer.flow import quantize
from qops.quantizer.rules import Rule

__all__ = ["QopsQuantizer", "Rule", "compare", "quantize"]

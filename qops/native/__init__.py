"""The CPU side: loads the C++ library, and writes the programs that it runs."""

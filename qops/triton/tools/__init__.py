"""Reports on the kernels and tunes them. No kernel imports anything from here."""

"""What the quantizer and the rewrites must agree on when they read a graph of ATen ops."""

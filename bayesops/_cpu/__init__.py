"""Building blocks of the CPU kernels: compilation, vector maths and threads."""

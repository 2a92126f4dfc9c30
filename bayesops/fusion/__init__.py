"""`bo.fuse`: compile the row-wise sums of a model's log-density into kernels."""

"""One host path for CUDA and OpenCL. Importing it loads no driver."""

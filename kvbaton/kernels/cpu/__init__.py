"""The CPU's kernels, which are also the reference for the GPU's."""

"""Kernels: in Triton for CUDA and ROCm, and in Pallas for TPUs.

A host may lack either, so import a module that needs one only where it is used. `scan` and `translation` need neither.
"""

VERSION = 4  # raise it with any change to a kernel, so that devices are probed again

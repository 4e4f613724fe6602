"""The CPU kernels themselves. Only the compiler's process imports these modules, so none of them imports torch.

As on a GPU, a kernel is a function that runs once for each of its programs, in any order and on any thread.
"""

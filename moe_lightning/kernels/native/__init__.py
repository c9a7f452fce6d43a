"""Float32 kernels for x86-64 Linux, in C++, that keep a whole operation inside one core's cache.

They are built when the package is. Without them, the same work is done with torch's operators.
"""

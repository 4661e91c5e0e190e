"""Writing vector kernels in Python, as LLVM IR, and running them."""

"""Code generation: the five kernels and the driver as LLVM IR, and their compilation to machine code."""

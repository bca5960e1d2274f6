"""The intermediate representation: traces, tracers, the interpreter and analyses. None needs llvmlite."""

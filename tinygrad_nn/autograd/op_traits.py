"""What a primitive can declare beyond its forward function and VJPs."""

from enum import Enum, auto

from .arrays import Value


class OpKind(Enum):
    """The category of a primitive. Backpropagation ignores it, and the compiler and `vmap` dispatch on it."""

    ELEMENTWISE = auto()  # each output element depends on the input elements at the same index
    MOVEMENT = auto()  # rearranges or selects elements of its first input
    REDUCTION = auto()
    PRODUCT = auto()
    SCATTER = auto()  # adds slices into a larger array
    LOOP = auto()  # repeats a trace, and has several results
    LOOP_RESULT = auto()  # selects one of them
    COMPOSITE = auto()  # its forward function is composed of other primitives
    OPAQUE = auto()  # arbitrary code that may raise; without a kernel, only NumPy can run it
    SOURCE = auto()  # SOURCE and CHECK occur only in traces
    CHECK = auto()


class DeferredGradient:
    """A VJP's result that is cheaper to compute once all contributions are known, as those of slices are."""

    def materialize(self) -> Value:
        raise NotImplementedError

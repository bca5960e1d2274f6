"""Error messages that give this library's equivalent of a PyTorch or SciPy name."""

from collections.abc import Mapping
from typing import Any

# PyTorch's keywords, and NumPy's equivalents.
KEYWORD_HINTS = {
    "dim": "axis=",
    "dims": "axes=",
    "keepdim": "keepdims=",
    "unbiased": "ddof=1, or ddof=0",
    "start_dim": "t.reshape(len(t), -1)",
}

DETACH_HINT = (
    "If a recurrent state is carried from one batch to the next, cut its graph after each step: "
    "state = state.detach(), for both parts of an LSTM's."
)
SCALED_PARAMETER_HINT = (
    "Tensor(values, requires_grad=True) * 0.1 is a result, and not a parameter. Scale the values first: "
    "Tensor(0.1 * values, requires_grad=True)."
)
_GRAPH_KEYWORD_HINTS = {
    "create_graph": "For a derivative that can be differentiated again, write grad(f)(x), which nests.",
    "retain_graph": f"Omit it: a backward pass never frees the graph. {DETACH_HINT}",
}

_NUMPY_FUNCTIONS = (
    "abs exp expm1 log log1p log2 log10 sqrt square reciprocal sin cos tan sinh cosh tanh sign floor ceil "
    "isnan isinf isfinite nan_to_num tril triu diag sort argsort"
)
_LIBRARY_FUNCTIONS = "relu sigmoid softmax log_softmax logsumexp"
_TENSOR_HINTS = {
    **{name: f"Write np.{name}(t)." for name in _NUMPY_FUNCTIONS.split()},
    **{name: f"Import {name} from tinygrad_nn, and write {name}(t)." for name in _LIBRARY_FUNCTIONS.split()},
    **dict.fromkeys(["cpu", "cuda", "device", "contiguous"], "Omit it: tensors are NumPy arrays on the CPU."),
    **dict.fromkeys(["to", "type", "type_as"], "Write t.astype(dtype). There is no device but the CPU."),
    **dict.fromkeys(["matmul", "mm", "bmm"], "Write t @ other."),
    **dict.fromkeys(["view", "view_as", "reshape_as"], "Write t.reshape(shape)."),
    **dict.fromkeys(["expand", "expand_as"], "Write np.broadcast_to(t, shape)."),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], "Write t.clip(low, high)."),
    **dict.fromkeys(["masked_fill", "masked_fill_"], "Write np.where(mask, value, t)."),
    **dict.fromkeys(["add_", "sub_", "mul_", "div_"], "Write t += x, t -= x, t *= x or t /= x."),
    **dict.fromkeys(["zero_", "fill_", "copy_", "uniform_", "normal_"], "Write t.data[...] = values."),
    "unsqueeze": "Write np.expand_dims(t, axis), or index with None, as in t[:, None].",
    "permute": "Write t.transpose(axes).",
    "t": "Write t.T.",
    "pow": "Write t ** exponent.",
    "eq": "Write t == other.",
    "norm": "Write np.linalg.norm(t).",
    "gather": "Write np.take_along_axis(t, indices, axis).",
    "chunk": "Write np.array_split(t, count, axis).",
    "split": "Write np.split(t, count, axis).",
    "unbind": "Write np.unstack(t, axis=axis).",
    "flip": "Write np.flip(t, axis).",
    "topk": "Take the first k of np.sort(t, descending=True) or np.argsort(t, descending=True).",
    "clone": "Write t.copy().",
    "dim": "Write t.ndim.",
    "numel": "Write t.size.",
    "float": "Write t.astype(np.float32).",
    "double": "Write t.astype(np.float64).",
    "long": "Write t.astype(np.int64).",
    "int": "Write t.astype(np.int32).",
    "bool": "Write t.astype(bool).",
    "requires_grad_": "Write t.requires_grad = True.",
    "retain_grad": "Omit it: every result that you hold gets its .grad.",
}

_DEFAULT_WORKAROUND = "Write it with other functions, declare it with `primitive`, or call .detach() first."


class MissingAttribute:
    """A descriptor that raises an AttributeError with `hint`.

    Unlike `__getattr__`, it slows down no other attribute. A subclass or an instance may still use the name.
    """

    def __init__(self, hint: str) -> None:
        self.hint = hint

    def __set_name__(self, base: type, name: str) -> None:
        self.base, self.name = base, name

    def __get__(self, instance: Any, owner: type) -> Any:
        later_bases = super(self.base, owner if instance is None else instance)
        if hasattr(later_bases, self.name):  # as in `class Model(Module, Mixin)`
            return getattr(later_bases, self.name)
        raise AttributeError(f"{owner.__name__} has no .{self.name}. {self.hint}")


class MigrationHintsMixin:
    locals().update({name: MissingAttribute(hint) for name, hint in _TENSOR_HINTS.items()})

    def __dir__(self) -> list[str]:
        """Without the missing attributes, so that editors do not offer them."""
        return [name for name in super().__dir__() if name not in _TENSOR_HINTS]


def add_migration_hints(base: type, hints: Mapping[str, str]) -> None:
    for name, hint in hints.items():
        attribute = MissingAttribute(hint)
        attribute.__set_name__(base, name)
        setattr(base, name, attribute)


def make_keyword_error(caller: str, keywords: Mapping[str, Any]) -> TypeError:
    """The error for `keywords` that a differentiating `caller` does not take."""
    keyword = next(name for name in (*_GRAPH_KEYWORD_HINTS, *keywords) if name in keywords)
    return TypeError(f"{caller} takes no {keyword}=. {_GRAPH_KEYWORD_HINTS.get(keyword, '')}".rstrip())


def get_workaround(name: str) -> str:
    """The hint for the function `name`, which has no VJP."""
    library, _, function = name.rpartition(".")
    if library == "scipy.special" and function in ("logsumexp", "softmax", "log_softmax"):
        return f"Import {function} from tinygrad_nn instead, or call .detach() first."
    if library == "scipy.linalg" and function in ("solve", "inv", "det", "eigh", "svd", "norm"):
        return f"Use np.linalg.{function} instead, or call .detach() first."
    if name == "scipy.linalg.cholesky":
        return "Use np.linalg.cholesky instead, which is SciPy's with lower=True, or call .detach() first."
    if name == "this function of SciPy":  # no public name, as with a sparse matrix's operators
        return f"{_DEFAULT_WORKAROUND} For A @ t with a sparse A, write np.matmul(A, t)."
    return _DEFAULT_WORKAROUND

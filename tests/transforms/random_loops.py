"""Random loops, compared with Python's. Run more seeds: python -m tests.transforms.random_loops 0 1000"""

import sys

import numpy as np

from tinygrad_nn import Tensor, grad, jit, no_grad, relu, scan, sigmoid, softmax, vmap, while_loop
from tinygrad_nn.autograd.core import as_tensor
from tinygrad_nn.autograd.tree_util import tree_leaves, tree_map, tree_unflatten


def scan_in_python(f, carry, xs=None, length=None, reverse=False):
    length = len(tree_leaves(xs)[0]) if length is None else length
    ys = [None] * length
    for step in range(length)[:: -1 if reverse else 1]:
        carry, ys[step] = f(carry, tree_map(lambda x: x[step], xs))  # noqa: B023
    return carry, tree_unflatten(ys[0], map(np.stack, zip(*map(tree_leaves, ys), strict=True)))


def while_in_python(cond, body, carry, max_steps):
    while cond(carry):
        carry = body(carry)
    return carry


def multiply_without_graph(a, b):
    with no_grad():
        return a * b


def scan_inside(a, b, p, loops):
    return loops[0](lambda h, bias: (np.tanh(h @ p["w"] + bias * b), None), a, p["table"])[0]


def iterate_inside(a, b, p, loops):
    def shrink(state):
        return state[0] + 1, np.sin(state[1]) * 0.7 + b * p["s"] * 0.1

    return loops[1](lambda state: state[0] < 1 + 2 * np.sum(a**2) % 3, shrink, (0, a), 5)[1]


# Each maps two matrices of shape (batch, width) to another.
SAMPLEWISE_OPS = [
    lambda a, b, p, loops: np.tanh(a @ p["w"] + p["b"]),
    lambda a, b, p, loops: sigmoid(a @ p["w"].T) * b,
    lambda a, b, p, loops: (a + b) * 0.5,
    lambda a, b, p, loops: np.sin(a) * p["s"] - b * 0.3,
    lambda a, b, p, loops: relu(a - 0.1) - np.exp(-(p["b"] ** 2)) * b,
    lambda a, b, p, loops: np.where(a > b, a, np.cos(b)),
    lambda a, b, p, loops: softmax(a + b),
    lambda a, b, p, loops: a[:, ::-1],
    lambda a, b, p, loops: np.concatenate([(a + b)[:, 1:], (a + p["b"])[:, :1]], 1),
    lambda a, b, p, loops: np.tanh(a * b.mean(1, keepdims=True)),
    lambda a, b, p, loops: np.cos(a) * b.detach(),
    lambda a, b, p, loops: np.tanh(a + multiply_without_graph(a, b)),
    lambda a, b, p, loops: grad(lambda z: np.sum(np.sin(z @ p["w"]) * b))(a) * 0.5,
    scan_inside,
]
MIXING_OPS = [
    lambda a, b, p, loops: a - b.mean(0),
    lambda a, b, p, loops: np.tanh(a @ b.T @ a * 0.1),
    lambda a, b, p, loops: a[::-1],
    lambda a, b, p, loops: np.tanh(a + p["table"][np.argmax(b, 1) % 3]),
    lambda a, b, p, loops: np.sort(a, 1) * 0.5 + b * 0.5,
    lambda a, b, p, loops: np.linalg.solve(np.tanh(a).T @ np.tanh(a) + np.eye(a.shape[1]), b.T).T,
    iterate_inside,
]


def make_case(seed):
    """`make_function(loops)`, and an argument for the function that it makes."""
    rng = np.random.default_rng(seed)
    batch, width, length = (int(rng.choice(sizes)) for sizes in ([1, 3, 9, 21], [2, 3, 8, 13], [1, 2, 5]))
    is_samplewise, is_while, reverse = (bool(x) for x in rng.random(3) < [0.5, 0.25, 0.4])
    candidates = SAMPLEWISE_OPS if is_samplewise else SAMPLEWISE_OPS + MIXING_OPS * 2
    op_count = int(rng.integers(1, 6))
    program = [
        (candidates[rng.integers(len(candidates))], *rng.integers(3 + k, size=2).tolist())
        for k in range(op_count)
    ]
    first, second, output = 2 + op_count, *rng.integers(3 + op_count, size=2).tolist()
    starts_from_zeros, keeps_outputs = (bool(x) for x in rng.random(2) < [0.3, 0.7])
    shapes = {"w": (width, width), "b": (width,), "s": (), "table": (3, width), "h": (batch, width)}
    shapes["xs"] = (batch, length, width)
    argument = {name: np.asarray(rng.normal(size=shape) * 0.6) for name, shape in shapes.items()}

    def make_function(loops):
        def run_loop(p):
            def step(carry, x):
                values = [carry["h"], carry["c"], x]
                for op, left, right in program:
                    values.append(op(values[left], values[right], p, loops))
                new = {"c": values[second], "h": values[first]}
                if "t" in carry:
                    new["t"] = carry["t"] + 1 + np.tanh(values[first].sum()) / 2
                return new, (values[output] if keeps_outputs else None)

            carry = {
                "h": Tensor(np.zeros((batch, width))) if starts_from_zeros else p["h"],
                "c": p["h"] * 0.5,
            }
            if is_while or not is_samplewise:
                carry["t"] = p["s"] * 1
            if is_while:
                carry, ys = (
                    loops[1](lambda c: c["t"] < length - 1, lambda c: step(c, p["xs"][:, 0])[0], carry, 20),
                    None,
                )
            else:
                carry, ys = loops[0](step, carry, p["xs"].transpose(1, 0, 2), reverse=reverse)
            return [carry["h"], carry["c"], *([] if ys is None else [ys])]

        return lambda p: run_loop(tree_map(as_tensor, p))

    return make_function, argument


def differentiate(function):
    gradient = grad(lambda p: sum(np.sum(np.sin(x + 0.3)) for x in tree_leaves(function(p))))
    return lambda p: [x for _, x in sorted(gradient(p).items())]


def map_over(name, function):
    """`function` for three values of one entry of its argument."""
    return lambda p: vmap(lambda value: function(p | {name: value}))(
        np.stack([p[name] * k for k in (1, -0.5, 1.7)])
    )


TRANSFORMS = {
    "value": lambda function: function,
    "gradient": differentiate,
    "second derivative": lambda function: differentiate(differentiate(function)),
    "vmap": lambda function: map_over("h", function),
    "vmap of gradient": lambda function: map_over("w", differentiate(function)),
    "gradient of vmap": lambda function: differentiate(map_over("s", function)),
}


def assert_all_close(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        scale = max(1, np.abs(reference.data).max())
        np.testing.assert_allclose(result.data, reference.data, rtol=1e-8, atol=1e-9 * scale)


def check_case(seed, transform_name):
    make_function, argument = make_case(seed)
    transform = TRANSFORMS[transform_name]
    expected = transform(make_function((scan_in_python, while_in_python)))(argument)
    function = transform(make_function((scan, while_loop)))
    assert_all_close(function(argument), expected)
    compiled = jit(function, backend="native")
    assert_all_close(compiled(argument), expected)
    assert compiled.backend == "native"
    assert_all_close(compiled(argument), expected)  # the first run has left values in its buffers
    assert "loop(" in compiled.explain()


if __name__ == "__main__":
    failure_count = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        transform_name = list(TRANSFORMS)[seed % len(TRANSFORMS)]
        try:
            check_case(seed, transform_name)
        except Exception as error:
            failure_count += 1
            print(f"seed {seed}, {transform_name}: {error!r}"[:300], flush=True)
    print(f"{failure_count} failures")
    sys.exit(bool(failure_count))

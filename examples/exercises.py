"""Checks the answers in the two lessons' notebooks. It is imported by them, and not run by itself.

A function is called on random inputs and compared with the library. A network is scored on new data.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, make_circles
from sklearn.model_selection import train_test_split

from tinygrad_nn import (
    SGD,
    BCELoss,
    Dense,
    Module,
    MSELoss,
    Sequential,
    Tensor,
    accuracy,
    grad,
    l2_penalty,
    sigmoid,
    tanh,
)

CHECKS: dict[str, Callable[[Any], None]] = {}


class WrongAnswerError(Exception):
    pass


class UnansweredError(Exception):
    pass


def check(name: str, answer: Any) -> None:
    """Print whether `answer` solves the exercise `name`. A wrong answer never stops the notebook."""
    exercise = CHECKS[name]
    try:
        exercise(require_answer(answer))
    except UnansweredError:
        print("Not answered yet. Replace each ... with your own code.")
    except WrongAnswerError as error:
        print(f"Not yet: {error}")
    except Exception as error:
        print(f"Not yet: your answer raised {type(error).__name__}: {error}")
    else:
        print("Right.")


def register_check(function: Callable[[Any], None]) -> Callable[[Any], None]:
    CHECKS[function.__name__] = function
    return function


def require_answer(answer: Any) -> Any:
    if answer is ... or (isinstance(answer, tuple) and any(part is ... for part in answer)):
        raise UnansweredError
    if answer is None:
        raise WrongAnswerError("there is no result. Does your function end with return?")
    return answer


def require_close(
    description: str, actual: Any, expected: Any, hint: str, common_errors: dict[str, Any] | None = None
) -> None:
    """`common_errors` maps a feedback message to the result that the error produces."""
    actual, expected = (
        x.numpy() if isinstance(x, Tensor) else np.asarray(x, float)
        for x in (require_answer(actual), expected)
    )
    if actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-5, atol=1e-7):
        return
    for message, result in (common_errors or {}).items():
        if np.shape(result) == actual.shape and np.allclose(actual, result):
            raise WrongAnswerError(message)
    if actual.shape != expected.shape:
        raise WrongAnswerError(
            f"{description} should have shape {expected.shape}, and yours has {actual.shape}. {hint}"
        )
    raise WrongAnswerError(f"{description} has other values than it should. {hint}")


def make_random_arrays(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def require_accuracy(model: Any, X: Any, y: Any, min_accuracy: float, hint: str) -> None:
    if not isinstance(model, Module):
        raise WrongAnswerError(f"pass the trained model itself, not a {type(model).__name__}.")
    if (score := accuracy(model.predict(X), y)) < min_accuracy:
        raise WrongAnswerError(
            f"it gets {score:.1%} of new samples right, and the goal is {min_accuracy:.0%}. {hint}"
        )


# Lesson 1. Samples are in columns: here 7 of them, with 2 features and 3 hidden units.


@register_check
def tanh_derivative(answer: Any) -> None:
    (z,) = make_random_arrays((3, 7))
    derivative = grad(lambda z: tanh(z).sum())(z)
    common_errors = {"`a` is tanh(z) already, so do not apply tanh again.": 1 - np.tanh(np.tanh(z)) ** 2}
    require_close(
        "the derivative",
        answer(np.tanh(z)),
        derivative,
        "It is 1 where a is 0, and 0 where a is 1 or -1.",
        common_errors,
    )


@register_check
def forward(answer: Any) -> None:
    X, W1, b1, W2, b2 = make_random_arrays((2, 7), (3, 2), (3, 1), (1, 3), (1, 1))
    A1, A2 = require_answer(answer(X, W1, b1, W2, b2))
    hidden = tanh(W1 @ X + b1)
    require_close("A1", A1, hidden, "Multiply with @, add the bias, and then apply tanh.")
    require_close("A2", A2, sigmoid(W2 @ hidden + b2), "The second layer reads A1, and ends in a sigmoid.")


@register_check
def cost(answer: Any) -> None:
    z, noise = make_random_arrays((1, 7), (1, 7))
    A2, Y = sigmoid(z).numpy(), (noise > 0).astype(float)
    J = BCELoss()(A2, Y).item()
    common_errors = {
        "the sign is wrong: a cost is never negative.": -J,
        "that is the sum. Take the mean.": 7 * J,
    }
    require_close(
        "the cost", answer(A2, Y), J, "It is one number, and each class has its own logarithm.", common_errors
    )


@register_check
def hidden_error(answer: Any) -> None:
    z, W2, dZ2 = make_random_arrays((3, 7), (1, 3), (1, 7))
    dZ1 = grad(lambda Z1: (dZ2 * (W2 @ tanh(Z1))).sum())(z)
    common_errors = {"that is the gradient for A1. It must still pass back through tanh.": W2.T @ dZ2}
    require_close(
        "dZ1", answer(dZ2, W2, np.tanh(z)), dZ1, "Go back through W2 with @, and tanh with *.", common_errors
    )


@register_check
def weight_gradient(answer: Any) -> None:
    dZ1, X, W1 = make_random_arrays((3, 7), (2, 7), (3, 2))
    dW1 = grad(lambda W: (dZ1 * (W @ X)).sum() / 7)(W1).numpy()
    common_errors = {"that is the sum over the samples. Divide by their number, X.shape[1].": 7 * dW1}
    require_close(
        "dW1", answer(dZ1, X), dW1, "It has the shape of W1, and is a mean over the samples.", common_errors
    )


@register_check
def circles(model: Any) -> None:
    X, y = make_circles(1000, factor=0.3, noise=0.05, random_state=1)
    require_accuracy(model, X, y, 0.98, "How many straight lines does it take to enclose a disc?")


@register_check
def ridge(answer: Any) -> None:
    weights = [Tensor(values, requires_grad=True) for values in make_random_arrays((3, 2), (1, 3))]
    penalty = answer(weights)
    common_errors = {
        "that is the lasso, which sums absolute values.": sum(abs(W.numpy()).sum() for W in weights)
    }
    require_close(
        "the penalty", penalty, l2_penalty(weights), "Sum the squares of all the weights.", common_errors
    )
    if not getattr(penalty, "requires_grad", False):
        raise WrongAnswerError(
            "the number is right, but it has no gradient. Use the tensors, not their .data."
        )


# Lesson 2


@register_check
def logistic(answer: Any) -> None:
    (z,) = make_random_arrays((7,))
    common_errors = {"yours falls as z grows. Look at the sign of z.": sigmoid(-z).numpy()}
    require_close("the result", answer(z), sigmoid(z), "It is 0.5 at 0, and rises to 1.", common_errors)


@register_check
def neuron_gradient(answer: Any) -> None:
    x, w = make_random_arrays((3,), (3,))
    for y in 0, 1:
        dw = grad(lambda w, y=y: BCELoss()(sigmoid(w @ x), y))(w).numpy()
        common_errors = {"that is the negative gradient. Check the sign.": -dw}
        require_close(
            "dw",
            answer(x, sigmoid(w @ x).item(), y),
            dw,
            "It is the gradient of z, times dz/dw.",
            common_errors,
        )


@register_check
def training_step(answer: Any) -> None:
    X, y = make_random_arrays((7, 2), (7,))
    student_model, reference_model = (Dense(2, 1, dtype=np.float64, rng=0) for _ in range(2))
    optimizer = SGD(student_model.parameters(), lr=0.1)
    for hint in (
        "Call backward on the cost, and then step.",
        "Gradients accumulate until zero_grad clears them.",
    ):
        if answer(student_model, MSELoss(), X, y, optimizer) is ...:
            raise UnansweredError
        reference_model.zero_grad()
        MSELoss()(reference_model(X), y).backward()
        SGD(reference_model.parameters(), lr=0.1).step()
        require_close("the weight", student_model.weight, reference_model.weight, hint)


@register_check
def collapse(answer: Any) -> None:
    W1, b1, W2, b2 = make_random_arrays((3, 2), (3, 1), (4, 3), (4, 1))
    W, b = require_answer(answer(W1, b1, W2, b2))
    at_zero = W2 @ b1 + b2
    require_close("W", W, W2 @ (W1 @ np.eye(2) + b1) + b2 - at_zero, "Multiply out W2 (W1 x + b1) + b2.")
    require_close("b", b, at_zero, "What do the two layers give when x is 0?")


@register_check
def parameter_count(answer: Any) -> None:
    parameters = Sequential(Dense(64, 20), Dense(20, 15), Dense(15, 10)).parameters()
    common_errors = {"you have left out the biases.": sum(p.size for p in parameters if p.ndim == 2)}
    hint = "Each unit has a weight for each of its inputs, and a bias."
    require_close("the count", answer, sum(p.size for p in parameters), hint, common_errors)


def split_digits() -> list[Any]:
    """X_train, X_test, y_train and y_test, with pixels from 0 to 1."""
    X, y = load_digits(return_X_y=True)
    return list(train_test_split(X / 16, y, test_size=0.2, stratify=y, random_state=0))


@register_check
def fix_network(model: Any) -> None:
    _, X, _, y = split_digits()
    require_accuracy(model, X, y, 0.93, "Act on the first finding of diagnose, and run the cell again.")

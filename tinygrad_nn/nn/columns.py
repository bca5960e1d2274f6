"""Column names, by which a DataFrame is aligned with the training data."""

from collections.abc import Sequence
from typing import Any


def _get_names(table: Any) -> list[str] | None:
    """None for an array, and for a frame whose column labels are 0, 1, 2, ...."""
    columns = getattr(table, "columns", None)
    if columns is None:
        return None
    names_or_indices = list(getattr(table, "column_names", columns))
    return (
        None
        if names_or_indices == list(range(len(names_or_indices)))
        else [str(name) for name in names_or_indices]
    )


def get_column_names(inputs: Sequence[Any]) -> tuple[str, ...] | None:
    """The names in all the frames among `inputs`, in order."""
    names = [name for table in inputs for name in _get_names(table) or ()]
    is_single_frame = len(inputs) == 1 and hasattr(inputs[0], "columns")
    return tuple(names or map(str, inputs[0].columns)) if names or is_single_frame else None


def reorder_columns(inputs: Sequence[Any], expected_names: tuple[str, ...] | None) -> list[Any]:
    """`inputs`, with each frame's columns in the order that the model was trained on."""
    names_by_input = [_get_names(table) for table in inputs] if expected_names else []
    given_names = [name for names in names_by_input for name in names or ()]
    if not expected_names or not given_names or tuple(given_names) == expected_names:
        return list(inputs)
    extra = [name for name in given_names if name not in set(expected_names)]
    missing = [name for name in expected_names if name not in set(given_names)] if all(names_by_input) else []
    if expected_names == tuple(map(str, range(len(expected_names)))) and set(given_names).isdisjoint(
        expected_names
    ):
        return list(inputs)  # the training data had no column names
    if extra or missing or len(set(expected_names)) < len(expected_names):
        differences = [
            f"{description} {names[:10]}"
            for description, names in (("lacks", missing), ("also has", extra))
            if names
        ]
        raise ValueError(
            f"the input's columns are not those that the model was trained on: it "
            f"{' and '.join(differences) or 'has repeated names in another order'}. Select the columns in "
            "model.input_columns, or pass .to_numpy() if the values are in the right order."
        )
    indices = {name: index for index, name in enumerate(expected_names)}
    return [
        table if names is None else _select_columns(table, names, indices)
        for table, names in zip(inputs, names_by_input, strict=True)
    ]


def _select_columns(frame: Any, names: list[str], indices: dict[str, int]) -> Any:
    labels = dict(zip(names, getattr(frame, "column_names", frame.columns), strict=True))
    ordered_labels = [labels[name] for name in sorted(names, key=indices.__getitem__)]
    return frame.select(ordered_labels) if hasattr(frame, "column_names") else frame[ordered_labels]

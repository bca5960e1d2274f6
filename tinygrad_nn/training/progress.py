"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def open_progress_bar(
    enabled: bool | None, total_steps: int | None, unit: str = "step"
) -> Iterator[Callable[[int, float], None]]:
    """Yield `advance(step_count, loss)`. By default, a terminal or notebook gets a bar after 1 s."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    is_interactive = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_interactive if enabled is None else enabled):
        yield lambda step_count, loss: None
        return
    from tqdm import tqdm  # imported lazily, to keep the package's import fast

    stream = sys.stdout if in_notebook else sys.stderr  # a notebook renders stderr as an error
    with tqdm(total=total_steps, unit=unit, delay=0 if enabled else 1, file=stream) as bar:

        def advance(step_count: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            bar.update(step_count)

        yield advance

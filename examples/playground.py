"""Watch a network train in a window. Choose the data, the input features, the layers and the training.

It needs a display. Inspired by TensorFlow Playground, by Daniel Smilkov and Shan Carter.
"""

import argparse
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.widgets import Button, CheckButtons, RadioButtons, Slider

from tinygrad_nn import (
    SGD,
    BCELoss,
    Dense,
    Sequential,
    accuracy,
    diagnose,
    l1_penalty,
    l2_penalty,
    leaky_relu,
    no_grad,
    relu,
    sigmoid,
    tanh,
)

if TYPE_CHECKING or __package__:
    from . import planar
else:  # run as a script
    import planar

DATASETS = ["one blob twice", "circles", "blob in a blob", "moons", "XOR", "spiral"]
NOISE_LEVELS = [0, 0.05, 0.1, 0.2, 0.3, 0.5]  # standard deviations, relative to that of the data
FEATURES: dict[str, Callable[[Any, Any], Any]] = {
    "x₁": lambda x1, x2: x1,
    "x₂": lambda x1, x2: x2,
    "x₁²": lambda x1, x2: x1**2,
    "x₂²": lambda x1, x2: x2**2,
    "x₁x₂": lambda x1, x2: x1 * x2,
    "sin 2x₁": lambda x1, x2: np.sin(2 * x1),
    "sin 2x₂": lambda x1, x2: np.sin(2 * x2),
}
ACTIVATIONS = {"tanh": tanh, "relu": relu, "leaky relu": leaky_relu, "sigmoid": sigmoid, "none": None}
PENALTIES = {"none": None, "ridge": l2_penalty, "lasso": l1_penalty}
LEARNING_RATES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]
STRENGTHS = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]
BATCH_SIZES = [1, 3, 10, 30, 100, "all"]
LAYERS, MAX_UNITS = ["layer 0", "layer 1", "layer 2"], 8  # numbered as in the findings of `diagnose`
STEPS_PER_FRAME, STEPS_PER_DIAGNOSIS, FRAMES_PER_TEXT_UPDATE, MAX_CURVE_POINTS = 5, 100, 5, 1000
MIN_PLOTTED_LOSS = 1e-12  # a logarithmic axis has no 0

# Blue is class 0, and negative. Orange is class 1, and positive.
COLORMAP = LinearSegmentedColormap.from_list("classes", ["tab:blue", "white", "tab:orange"])
BORDER_RGBA = (80, 80, 80, 255)
TILE_SIZE, TILE_PITCH, WIDTH = 40, 48, 400  # in pixels


@dataclass(frozen=True)
class Settings:
    data: str = "circles"
    hidden: tuple[int, ...] = (4, 2)
    activation: str = "tanh"
    learning_rate: float = 0.1
    penalty: str = "none"
    strength: float = 0.001
    batch_size: int | str = "all"
    noise: float = 0
    features: tuple[str, ...] = ("x₁", "x₂")


def sample_points(name: str, seed: int) -> tuple[Any, Any]:
    """The points and the labels of the data set `name`."""
    rng = np.random.default_rng(seed)
    if name == "XOR":
        X = rng.uniform(0.05, 1, (400, 2)) * rng.choice([-1, 1], (400, 2))
        return X, (X[:, 0] * X[:, 1] < 0).astype(int)
    if name == "spiral":
        radius, y = rng.uniform(0.05, 1, 400), np.arange(400) % 2
        angle = 3.5 * np.pi * radius + np.pi * y
        return radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), y
    X, y = planar.planar_sets(seed)[DATASETS.index(name)]
    return X, y


def make_datasets(name: str, noise: float) -> list[tuple[Any, Any]]:
    """A training set and a held-out set, standardised so that the features suit every data set."""
    datasets, rng = [sample_points(name, seed) for seed in (0, 1)], np.random.default_rng(2)
    mean, std = datasets[0][0].mean(axis=0), datasets[0][0].std()
    return [((X - mean) / std + rng.normal(0, noise, X.shape), y) for X, y in datasets]


class Experiment:
    """A network, its data and its losses so far. All training is here; `Window` only displays it."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self.settings = settings
        self.rng = rng = np.random.default_rng(seed)
        self.datasets = make_datasets(settings.data, settings.noise)
        self.training, self.held_out = ((self.compute_features(X), y) for X, y in self.datasets)
        sizes, activation = [len(settings.features), *settings.hidden], ACTIVATIONS[settings.activation]
        hidden = [Dense(sizes[k], sizes[k + 1], activation, rng=rng) for k in range(len(sizes) - 1)]
        self.model = Sequential(*hidden, Dense(sizes[-1], 1, sigmoid, rng=rng))
        self.optimizer = SGD(self.model.parameters(), lr=settings.learning_rate)
        self.steps, self.diverged, self.advice = 0, False, ""
        self.curve: list[tuple[float, ...]] = []  # the step, the training loss and the held-out loss
        self.record_metrics()

    def compute_features(self, points: Any) -> Any:
        return np.column_stack([FEATURES[name](*points.T) for name in self.settings.features])

    def sample_batch(self) -> tuple[Any, Any]:
        X, y = self.training
        if self.settings.batch_size == "all":
            return X, y
        indices = self.rng.choice(len(X), int(self.settings.batch_size), replace=False)
        return X[indices], y[indices]

    def train_steps(self, steps: int) -> None:
        penalty = PENALTIES[self.settings.penalty]
        self.optimizer.lr = self.settings.learning_rate
        try:
            for _ in range(steps):
                X, y = self.sample_batch()
                self.optimizer.zero_grad()
                cost = BCELoss()(self.model(X), y)
                if penalty:
                    cost = cost + self.settings.strength * penalty([layer.weight for layer in self.model])
                cost.backward()
                self.optimizer.step()
                self.steps += 1
                if self.steps % STEPS_PER_DIAGNOSIS == 0:
                    self.advice = "".join(diagnose(self.model, BCELoss(), self.training).findings[:1])
        except FloatingPointError:
            self.diverged, self.advice = (
                True,
                "The run diverged: a value overflowed. Lower the learning rate.",
            )
        self.record_metrics()

    def record_metrics(self) -> None:
        """Record the losses without the penalty, so that they are comparable."""
        with no_grad():
            results = [(self.model(X), y) for X, y in (self.training, self.held_out)]
            self.curve.append((self.steps, *[BCELoss()(output, y).item() for output, y in results]))
            self.scores = [accuracy(np.nan_to_num(output.numpy()), y) for output, y in results]
        if len(self.curve) > MAX_CURVE_POINTS:
            del self.curve[1:-1:2]

    def compute_layer_outputs(self, points: Any) -> list[Any]:
        """The features of `points`, followed by the output of each layer, with one column per unit."""
        values = [self.compute_features(points)]
        with no_grad():
            for layer in self.model:
                values.append(layer(values[-1]).numpy())
        return [np.nan_to_num(array) for array in values]


class Window:
    def __init__(self, settings: Settings, seed: int = 0) -> None:
        self.seed, self.running, self.redraws = seed, True, 0
        self.figure = plt.figure("tinygrad_nn playground", figsize=(12.5, 7))
        self.background: Any = None
        self.background_with_text: Any = None
        self.add_panels()
        self.add_controls(settings)
        self.start(settings)
        self.figure.canvas.mpl_connect("draw_event", self.cache_background)
        self.timer = self.figure.canvas.new_timer(interval=10)
        self.timer.add_callback(self.advance_frame)
        self.figure.canvas.mpl_connect("close_event", lambda event: self.timer.stop())

    def add_panels(self) -> None:
        figure = self.figure
        self.units = figure.add_axes((0.225, 0.17, 0.42, 0.62))
        self.units.set_title("The output of each unit across the plane, and the weights", size=11)
        self.units.set_frame_on(False)
        self.units.tick_params(length=0)
        self.edges = self.units.add_collection(LineCollection([]))
        self.mosaic = self.units.imshow(np.zeros((MAX_UNITS * TILE_PITCH, WIDTH, 4)), interpolation="nearest")

        self.plane = figure.add_axes((0.7, 0.43, 0.28, 0.5))
        self.plane.set_title("Output, on training (o) and held-out (+) points", size=11)
        self.shade = self.plane.imshow(
            [[0.5]], COLORMAP, vmin=-0.6, vmax=1.6, origin="lower", aspect="auto", interpolation="bilinear"
        )
        # Held-out points of class 0 and 1, and then training points. Lines draw faster than scatter plots.
        marker_styles: list[dict[str, Any]] = [{"marker": "+"}, {"marker": "o", "mec": "white"}]
        self.dots = [
            self.plane.plot([], [], color=colour, linestyle="", ms=4.5, mew=0.6, **style)[0]
            for style in marker_styles
            for colour in ("tab:blue", "tab:orange")
        ]

        self.losses = figure.add_axes((0.7, 0.08, 0.28, 0.25), xlabel="step", ylabel="loss", yscale="log")
        self.losses.yaxis.set_major_formatter("{x:g}")
        self.losses.yaxis.set_minor_formatter("")
        self.lines = self.losses.plot([], [], "k", [], [], "r--")
        self.losses.legend(self.lines, ["training", "held-out"], loc=(0.15, 1), ncols=2, frameon=False)
        self.status = figure.text(0.225, 0.105, "", family="monospace", size=9, va="center")
        self.advice = figure.text(0.225, 0.078, "", color="tab:red", size=9, va="top")
        self.text_artists = [self.status, self.advice]
        self.plot_artists = [self.edges, self.mosaic, self.shade, *self.dots, *self.lines]
        for artist in self.text_artists + self.plot_artists:
            artist.set_animated(True)

    def add_controls(self, settings: Settings) -> None:
        self.controls: dict[str, Any] = {}

        def add_list_axes(title: str, row_count: int, left: float, top: float, width: float = 0.11) -> Any:
            self.figure.text(left + 0.01, top - 0.008, title, weight="bold")
            height = 0.028 * (row_count + 1)
            return self.figure.add_axes((left, top - height, width, height), frame_on=False)

        def add_radio_buttons(
            name: str, options: list[str], left: float, top: float, width: float = 0.11
        ) -> None:
            ax = add_list_axes(name.capitalize(), len(options), left, top, width)
            active = options.index(getattr(settings, name))
            self.controls[name] = RadioButtons(ax, options, active, useblit=False)
            self.controls[name].on_clicked(lambda option: self.change_settings(**{name: option}))

        def add_slider(label: str, values: list[Any], value: Any, position: Any, on_select: Any) -> None:
            ax, index = self.figure.add_axes((*position, 0.085, 0.03)), values.index(value)
            slider = Slider(ax, label, 0, len(values) - 1, valinit=index, valstep=1, initcolor="none")
            for text, x in (slider.label, -0.08), (slider.valtext, 1.08):  # clear of the handle
                text.set_x(x)
            slider.valtext.set_text(str(value))

            def on_changed(index: float) -> None:
                slider.valtext.set_text(str(values[int(index)]))
                on_select(values[int(index)])

            slider.on_changed(on_changed)
            self.controls[label] = slider

        def add_setting_slider(name: str, values: list[Any], position: tuple[float, float]) -> None:
            def on_select(value: Any) -> None:
                self.change_settings(**{name: value})

            add_slider(name.replace("_", " "), values, getattr(settings, name), position, on_select)

        def add_button(label: str, left: float, action: Any) -> None:
            button = Button(self.figure.add_axes((left, 0.015, 0.054, 0.05)), label, useblit=False)
            button.on_clicked(lambda event: action())
            self.controls[label.lower()] = button

        add_radio_buttons("data", DATASETS, 0.005, 0.97)
        add_setting_slider("noise", NOISE_LEVELS, (0.065, 0.755))
        ax = add_list_axes("Input features", len(FEATURES), 0.005, 0.72)
        is_checked = [name in settings.features for name in FEATURES]
        self.controls["features"] = CheckButtons(ax, list(FEATURES), is_checked, useblit=False)
        self.controls["features"].on_clicked(self.select_features)
        self.figure.text(0.015, 0.475, "Hidden layers and units", weight="bold")
        add_slider("layers", [0, 1, 2, 3], len(settings.hidden), (0.065, 0.43), self.resize_layers)
        for k, (name, size) in enumerate(zip(LAYERS, [*settings.hidden, 4, 4, 4], strict=False)):
            add_slider(
                name, list(range(1, MAX_UNITS + 1)), size, (0.065, 0.39 - 0.04 * k), self.resize_layers
            )
        add_radio_buttons("activation", list(ACTIVATIONS), 0.005, 0.27)
        self.figure.text(0.225, 0.962, "Training", weight="bold")
        add_setting_slider("learning_rate", LEARNING_RATES, (0.305, 0.915))
        add_setting_slider("batch_size", BATCH_SIZES, (0.305, 0.875))
        add_radio_buttons("penalty", list(PENALTIES), 0.425, 0.97, width=0.075)
        add_setting_slider("strength", STRENGTHS, (0.555, 0.94))
        add_button("Pause", 0.012, lambda: self.set_running(not self.running))
        add_button("Step", 0.07, self.take_single_step)
        add_button("Restart", 0.128, self.restart)

    def select_features(self, clicked_name: str) -> None:
        if names := self.controls["features"].get_checked_labels():
            self.change_settings(features=tuple(names))
        else:  # a network needs an input, so check the last one again
            self.controls["features"].set_active(list(FEATURES).index(clicked_name))

    def resize_layers(self, _: int) -> None:
        names = LAYERS[: int(self.controls["layers"].val)]
        self.change_settings(hidden=tuple(int(self.controls[name].val) + 1 for name in names))

    def change_settings(self, **changes: Any) -> None:
        """A new learning rate, batch size or penalty applies to the current network. Others restart it."""
        settings = replace(self.experiment.settings, **changes)
        keeps_network = changes.keys() <= {"learning_rate", "batch_size", "penalty", "strength"}
        if keeps_network and not self.experiment.diverged:
            self.experiment.settings = settings
        elif settings != self.experiment.settings:
            self.start(settings)

    def restart(self) -> None:
        self.seed += 1
        self.start(self.experiment.settings)

    def set_running(self, running: bool) -> None:
        self.running = running
        self.controls["pause"].label.set_text("Pause" if running else "Run")
        self.figure.canvas.draw_idle()

    def take_single_step(self) -> None:
        self.experiment.train_steps(1)
        self.update()
        self.set_running(False)

    def start(self, settings: Settings) -> None:
        self.experiment = experiment = Experiment(settings, self.seed)
        X = experiment.datasets[0][0]
        margin = 0.1 * np.ptp(X, axis=0)
        low, high = X.min(axis=0) - margin, X.max(axis=0) + margin
        self.grid = np.stack(np.meshgrid(*np.linspace(low, high, 2 * TILE_SIZE).T), axis=-1).reshape(-1, 2)
        self.shade.set_extent((low[0], high[0], low[1], high[1]))
        self.plane.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        groups = [X[y == label] for X, y in experiment.datasets[::-1] for label in (0, 1)]
        for dots, points in zip(self.dots, groups, strict=True):
            dots.set_data(*points.T)
        for k, name in enumerate(LAYERS):
            self.controls[name].ax.set_visible(k < len(settings.hidden))
        self.lay_out_units([len(settings.features), *settings.hidden, 1])
        self.losses.set(xlim=(0, 500), ylim=(0.1, 1))
        self.update()
        self.figure.canvas.draw_idle()

    def lay_out_units(self, sizes: list[int]) -> None:
        """Position the heat map of each unit, and add an edge for each weight."""
        self.tile_lefts = np.linspace(0, WIDTH - TILE_SIZE, len(sizes)).astype(int)
        self.tile_tops = [
            TILE_PITCH * np.arange(size) + ((MAX_UNITS - size + 1) * TILE_PITCH - TILE_SIZE) // 2
            for size in sizes
        ]
        self.edges.set_segments(
            [
                [
                    (self.tile_lefts[k] + TILE_SIZE, source + TILE_SIZE / 2),
                    (self.tile_lefts[k + 1], unit + TILE_SIZE / 2),
                ]
                for k in range(len(sizes) - 1)
                for unit in self.tile_tops[k + 1]
                for source in self.tile_tops[k]
            ]
        )
        self.units.set_xticks(
            self.tile_lefts + TILE_SIZE / 2, ["inputs", *LAYERS[: len(sizes) - 2], "output"]
        )
        self.units.set_yticks(self.tile_tops[0] + TILE_SIZE / 2, self.experiment.settings.features)

    def advance_frame(self) -> None:
        if self.running and not self.experiment.diverged:
            self.experiment.train_steps(STEPS_PER_FRAME)
            self.update()
            self.redraw()

    def update(self) -> None:
        experiment = self.experiment
        layer_outputs = experiment.compute_layer_outputs(self.grid)
        self.shade.set_data(layer_outputs[-1].reshape(2 * TILE_SIZE, 2 * TILE_SIZE))
        self.update_units([*layer_outputs[:-1], 2 * layer_outputs[-1] - 1])
        self.update_curves()
        (_, loss, held_out_loss), (score, held_out_score) = experiment.curve[-1], experiment.scores
        self.status.set_text(
            f"step {experiment.steps:<7,} training: loss {loss:<9.3g} {score:6.1%} right\n"
            f"{'':12} held-out: loss {held_out_loss:<9.3g} {held_out_score:6.1%} right"
        )
        self.advice.set_text(textwrap.fill(experiment.advice, 85))

    def update_curves(self) -> None:
        """The limits grow by factors of 2 and 10, since each change redraws the whole figure."""
        table = np.array(self.experiment.curve)
        steps, losses = table[:, 0], np.maximum(table[:, 1:], MIN_PLOTTED_LOSS)
        for line, curve in zip(self.lines, losses.T, strict=True):
            line.set_data(steps, np.where(np.isfinite(curve), curve, 1e100))  # an overflow exits at the top
        max_step, limits = self.losses.get_xlim()[1], self.losses.get_ylim()
        exponents = np.log10([*limits, *losses[np.isfinite(losses)]])
        new_limits = 10 ** np.floor(exponents.min()), 10 ** np.ceil(exponents.max())
        if steps[-1] > max_step or new_limits != limits:
            self.losses.set(xlim=(0, 2 * max_step if steps[-1] > max_step else max_step), ylim=new_limits)
            self.figure.canvas.draw_idle()

    def update_units(self, layer_outputs: list[Any]) -> None:
        """Compose all heat maps into one image, which draws much faster than one image per unit."""
        mosaic = np.zeros((MAX_UNITS * TILE_PITCH, WIDTH, 4), np.uint8)
        for left, tops, array in zip(self.tile_lefts, self.tile_tops, layer_outputs, strict=True):
            values = array.T.reshape(-1, 2 * TILE_SIZE, 2 * TILE_SIZE)[:, ::-2, ::2]
            values = values / np.maximum(abs(values).max(axis=(1, 2), keepdims=True), 1)
            tiles = COLORMAP(0.5 + values / 2, bytes=True)
            tiles[:, [0, -1]] = tiles[:, :, [0, -1]] = BORDER_RGBA
            for top, tile in zip(tops, tiles, strict=True):
                mosaic[top : top + TILE_SIZE, left : left + TILE_SIZE] = tile
        self.mosaic.set_data(mosaic)
        weights = np.concatenate([layer.weight.numpy().ravel() for layer in self.experiment.model])
        self.edges.set(linewidth=np.minimum(abs(weights), 3), color=COLORMAP((weights > 0).astype(float)))

    # Blitting: the static background is drawn once and cached. `text_artists` are slow, so they are drawn and
    # cached every FRAMES_PER_TEXT_UPDATE frames. Only `plot_artists` are drawn in every frame.

    def cache_background(self, event: Any) -> None:
        if not event.canvas.is_saving():
            self.background, self.background_with_text = event.canvas.copy_from_bbox(self.figure.bbox), None
        for artist in self.text_artists + self.plot_artists:
            artist.draw(event.renderer)

    def redraw(self) -> None:
        canvas: Any = self.figure.canvas
        if self.background is None:  # the window has not opened yet
            return
        if (
            self.background_with_text is None
            or self.redraws % FRAMES_PER_TEXT_UPDATE == 0
            or self.experiment.diverged
        ):
            canvas.restore_region(self.background)
            for text in self.text_artists:
                self.figure.draw_artist(text)
            self.background_with_text = canvas.copy_from_bbox(self.figure.bbox)
        canvas.restore_region(self.background_with_text)
        for artist in self.plot_artists:
            self.figure.draw_artist(artist)
        canvas.blit(self.figure.bbox)
        self.redraws += 1


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed of the first initial weights")
    parser.add_argument(
        "--measure", type=float, metavar="SECONDS", help="run the largest network, and count the redraws"
    )
    args = parser.parse_args(argv)

    window = Window(Settings(hidden=(MAX_UNITS,) * 3) if args.measure else Settings(), args.seed)
    if window.figure.canvas.required_interactive_framework is None:
        parser.error(
            "matplotlib cannot open a window here. It needs a display, and tkinter or PyQt6. "
            "In a notebook, use plot.Film."
        )
    window.timer.start()
    if not args.measure:
        plt.show()
        return
    plt.pause(1)  # for the window to open
    start, before = time.perf_counter(), window.redraws
    window.figure.canvas.start_event_loop(args.measure)
    print(f"{(window.redraws - before) / (time.perf_counter() - start):.1f} redraws a second")
    plt.close(window.figure)


if __name__ == "__main__":
    main()

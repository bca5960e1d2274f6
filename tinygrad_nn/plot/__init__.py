"""Plots, with matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes."""

from ..io.pickling import register_pickle_names as _register_pickle_names
from .activation_curves import activations
from .boundary import decision_boundary
from .confusion import confusion_matrix
from .film import Film
from .graph_dot import to_dot
from .graph_drawing import graph
from .images import image_grid
from .learning_curves import history
from .network_diagram import network

__all__ = [
    "Film",
    "activations",
    "confusion_matrix",
    "decision_boundary",
    "graph",
    "history",
    "image_grid",
    "network",
    "to_dot",
]

_register_pickle_names(__name__)

"""Per-estimator caches, which only affect speed."""

import weakref
from typing import Any

from .network import Network
from .trainer import Trainer


class Workspace:
    """A call removes an entry while using it, which excludes other threads, and returns it if still valid."""

    def __init__(self) -> None:
        self.parameters: list[Any] = []  # a snapshot from the last validation
        self.trainer: Trainer | None = None  # built with `parameters`
        self.networks: dict[Any, list[Network]] = {}  # by dtype of X: a pool of idle networks


# Stored outside the estimators, so that no pickle, clone or attribute copy includes a workspace.
_workspaces: weakref.WeakKeyDictionary[Any, Workspace] = weakref.WeakKeyDictionary()


def get_workspace(mlp: Any) -> Workspace:
    return _workspaces.get(mlp) or _workspaces.setdefault(mlp, Workspace())

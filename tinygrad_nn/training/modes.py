"""Finds the modules that a run of `train` trains, and keeps them in training mode."""

from typing import Any, NamedTuple

from ..autograd.core import Tensor
from ..introspection.references import Reference, find_references, get_methods
from ..nn.module import Module


def find_reachable_modules(*roots: Any) -> list[Module]:
    """Every module that `roots` reference, also through the methods of other modules."""
    modules: list[Module] = []
    visited: dict[Any, Any] = {}
    references: list[Reference] = [((), root) for root in roots]
    while references:
        targets = find_references(references, _is_module, visited, include_owners=True)
        references = []
        for _, module in targets:
            visited[id(module)] = module
            modules.append(module)
            references += [((), child) for _, child in module.children()] + get_methods(module)
    return modules


def _is_module(item: Any) -> bool:
    return isinstance(item, Module)


class TrainedModules(NamedTuple):
    roots: list[Module]  # the outermost ones
    modules: list[Module]  # `roots` and their submodules, without duplicates


def find_trained_modules(model: Any, loss: Any, params: list[Tensor]) -> TrainedModules:
    """The modules that `model` and `loss` reference, except other models, such as a teacher."""
    roots = [model] if isinstance(model, Module) else []
    reachable = find_reachable_modules(loss) if roots else find_reachable_modules(model, loss)
    trained_params = set(params)
    owned = [(module, module.parameters()) for module in reachable]
    roots += [module for module, own_params in owned if not trained_params.isdisjoint(own_params)]
    excluded_ids = {
        id(inner)
        for module, own_params in owned
        if own_params and trained_params.isdisjoint(own_params)
        for inner in module.modules()
    }
    outermost, covered = [], dict[int, Module]()
    for module in roots + [module for module in reachable if id(module) not in excluded_ids]:
        if id(module) not in covered:
            outermost.append(module)
            covered |= {id(inner): inner for inner in module.modules()}
    return TrainedModules(outermost, list(covered.values()))


class TrainingMode:
    """Keeps the `roots` and their submodules in training mode during a run."""

    def __init__(self, roots: list[Module], modules: list[Module]) -> None:
        self.roots, self._modules = roots, modules

    def enable(self) -> None:
        for root in self.roots:
            root.train()
        self._flags = [module._training for module in self._modules]

    def reenable_if_changed(self) -> None:
        if [module._training for module in self._modules] != self._flags:
            self._modules = [module for root in self.roots for module in root.modules()]
            self.enable()

"""llvmlite is asked for only where it has a wheel. The table was made with `pip download --platform`."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_wheel"),
    [
        ("linux", "x86_64", "3.14", True),
        ("linux", "aarch64", "3.15", True),
        ("linux", "armv7l", "3.14", False),
        ("linux", "ppc64le", "3.14", False),
        ("linux", "x86_64", "3.16", False),
        ("darwin", "arm64", "3.15", True),
        ("darwin", "x86_64", "3.14", False),
        ("win32", "AMD64", "3.15", True),
        ("win32", "ARM64", "3.14", True),
        ("win32", "ARM64", "3.15", False),
        ("win32", "x86", "3.14", False),
        ("emscripten", "wasm32", "3.14", False),
    ],
)
def test_llvmlite_is_required_where_it_has_a_wheel(system, machine, python, has_wheel):
    platform = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    allowed = [
        version
        for requirement in map(Requirement, PROJECT["dependencies"])
        if requirement.name == "llvmlite" and requirement.marker.evaluate(platform)
        for version in requirement.specifier.filter(["0.45.1", "0.50.0"])
    ]
    assert allowed == (["0.50.0"] if has_wheel else [])


def test_readme_recipe_installs_every_dependency_except_llvmlite():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    required = [item for item in map(Requirement, PROJECT["dependencies"]) if item.name != "llvmlite"]
    assert re.search(r"`pip install (numpy .*?)`", readme)[1].split() == [item.name for item in required]
    assert not any(item.marker for item in required)

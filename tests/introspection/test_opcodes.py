"""The opcode table covers the running Python, and anything outside it falls back."""

import dis

import numpy as np
import pytest

from tinygrad_nn import jit, vmap
from tinygrad_nn.introspection.opcodes import OPCODE_CLASSES, OpcodeClass, decode


def test_every_opcode_is_classified():
    assert dis.opmap.keys() <= OPCODE_CLASSES.keys()


def test_no_instruction_that_names_something_is_local():
    named = {dis.opname[opcode] for opcode in dis.hasname}
    assert "LOAD_GLOBAL" in named
    assert all(OPCODE_CLASSES[name] is not OpcodeClass.LOCAL for name in named)


def test_a_renamed_opcode_causes_a_fallback(monkeypatch):
    monkeypatch.setattr(dis, "opmap", {**dis.opmap, "LOAD_MODULE_NAME": dis.opmap["LOAD_GLOBAL"]})
    with pytest.raises(RuntimeError, match="unknown opcode LOAD_MODULE_NAME"):
        jit(lambda x: x + 1, backend="native")(1.0)
    counter = iter(range(3))
    assert vmap(lambda x: x + next(counter))(np.zeros(3)).tolist() == [0, 1, 2]


def test_an_instruction_is_found_at_the_offset_of_its_prefix():
    code = compile("[" + ", ".join(f"name{index}" for index in range(300)) + "]", "<test>", "eval")
    prefixes = [item.offset for item in dis.get_instructions(code) if item.opname == "EXTENDED_ARG"]
    assert decode(code)[prefixes[-1]].argument == "name299"

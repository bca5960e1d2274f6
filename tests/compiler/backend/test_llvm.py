"""Loading llvmlite, the kernel cache and cross-compilation."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests.compiler.backend import random_cases
from tests.compiler.backend.workloads import run_script, train_model
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.codegen.target import Target, disable_sve


def test_training_falls_back_without_llvmlite():
    script = """
        import sys
        sys.modules["llvmlite"] = None
        model, optimizer = make_model()
        history = train(model, CrossEntropy(), data, optimizer, epochs=200)
        print(history.backend, "llvmlite" in history.backend_reason, history.loss[-1] < history.loss[0])
    """
    assert run_script(script) == "numpy True True"


def test_training_falls_back_if_llvmlite_fails_to_load(tmp_path):
    (tmp_path / "llvmlite").mkdir()
    (tmp_path / "llvmlite" / "__init__.py").touch()
    (tmp_path / "llvmlite" / "binding.py").write_text("raise OSError('no libllvmlite.so')")
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        model, optimizer = make_model()
        history = train(model, CrossEntropy(), data, optimizer, epochs=200)
        print(history.backend, "libllvmlite" in history.backend_reason, history.loss[-1] < history.loss[0])
    """
    assert run_script(script) == "numpy True True"


def test_import_loads_no_heavy_dependency():
    heavy = "llvmlite", "matplotlib", "tqdm", "scipy", "sklearn", "pandas", "onnx", "safetensors"
    assert run_script(f"import sys; print([name for name in {heavy} if name in sys.modules])") == "[]"


def test_one_graph_is_compiled_once(monkeypatch):
    train_model(0, 9, epochs=1)
    monkeypatch.setattr(llvm, "create_mcjit_compiler", None)
    assert len(train_model(1, 9, epochs=2)[0]) == 8


@pytest.mark.parametrize("seed", range(12))
def test_the_code_compiles_for_aarch64(seed, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # This CPU's name implies SVE, and its features are those that some virtual machines report.
    arm = disable_sve(
        Target("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,-sve,+sve2,+sve2-aes", 16, 32)
    )
    try:
        llvm.Target.from_triple(arm.triple)
    except RuntimeError:
        pytest.skip("this llvmlite has no aarch64 back end")

    class AssembledError(Exception):
        pass

    def assemble(module, target_machine):
        module.verify()
        raise AssembledError(target_machine.emit_assembly(module))

    monkeypatch.setattr(llvm, "create_mcjit_compiler", assemble)
    with override_settings(target=arm), pytest.raises(AssembledError, match="fmla") as assembly:
        random_cases.run_case(seed, (np.float32, np.float64)[seed % 2], "native")
    assert "\tisb" in str(assembly.value)  # the pause in the driver's spin loop
    assert not re.search(r"\b[zp]\d+[./]", str(assembly.value))  # SVE's registers

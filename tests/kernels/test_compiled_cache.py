"""No kernel that was compiled for other constants is taken from Triton's cache."""

import ast
import os
import subprocess
import sys
from pathlib import Path

from kvbaton.kernels import cuda


def cache_folder(root, change):
    program = f"""
from kvbaton.kernels import columns
columns.INPUT_WIDTH += {change}
import triton, kvbaton.kernels.cuda
print(triton.knobs.cache.dir)
"""
    environment = os.environ | {"TRITON_CACHE_DIR": str(root)}
    return Path(subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip())


def test_each_layout_of_the_columns_has_its_own_folder(tmp_path):
    usual, wider = (cache_folder(tmp_path, change) for change in (0, 1))
    assert usual != wider and usual.parent == wider.parent == tmp_path
    assert cache_folder(usual, 0) == usual


def test_kernels_read_constants_from_no_other_module():
    sources = list(Path(cuda.__file__).parent.glob("*.py"))
    modules = {path.stem for path in Path(cuda.__file__).parents[1].rglob("*.py")}
    read = {
        node.value.id
        for path in sources
        for kernel in ast.walk(ast.parse(path.read_text()))
        if isinstance(kernel, ast.FunctionDef) and "jit" in "".join(map(ast.unparse, kernel.decorator_list))
        for node in ast.walk(kernel)
        if isinstance(node, ast.Attribute) and node.attr.isupper() and isinstance(node.value, ast.Name)
    }
    assert read & modules == {"columns"}

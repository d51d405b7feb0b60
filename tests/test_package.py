import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import genbayes

pytestmark = pytest.mark.slow


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numpyro_still_works_if_arviz_is_imported_first():
    run("import arviz, genbayes, numpyro; numpyro.factor('x', 0.0)")


def test_importing_starts_no_backend_and_loads_no_plotting():
    run(
        "import sys, genbayes, jax, numpyro; numpyro.set_host_device_count(3);"
        "assert jax.local_device_count() == 3;"
        "assert not {'arviz', 'matplotlib'} & set(sys.modules)"
    )


def test_no_folder_has_more_than_fifteen_modules():
    modules = Path(genbayes.__file__).parent.rglob("*.py")
    sizes = Counter(path.parent for path in modules if path.name != "__init__.py")
    assert max(sizes.values()) <= 15, sizes.most_common(1)


def test_no_private_name_of_another_library_is_imported():
    for path in Path(genbayes.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f".{getattr(node, 'module', '')}.{alias.name}"
                    assert "._" not in name or name.startswith((".genbayes.", ".__future__."))

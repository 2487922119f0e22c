"""Imports point down the table in docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "hostagent": ("controlplane.api", "p4src"),
    "controlplane": ("p4src",),
    "softswitch": ("p4src",),
    "p4src": (),
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_down(folder):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    ours = {name for name in imported if name.startswith(("switchsum", "torch", *MAY_IMPORT))}
    assert ours
    assert not {name for name in ours if not name.startswith((folder, *MAY_IMPORT[folder]))}

"""Imports point down the tables in docs/architecture.md and docs/agent.md."""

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
AGENT_ORDER = [
    *("daemon", "metrics", "service", "gossip", "collectives", "control", "cpu", "group"),
    *("transport", "ipc", "engine", "threads"),
]
STARTS_THE_AGENT = {"switchsum/cli/agent.py": {"daemon"}}


def imports(path):
    imported = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {prefix + alias.name for alias in node.names}
    return imported


def agent_parts(path):
    return {name.split(".")[1] for name in imports(path) if name.startswith("hostagent.")}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_down(folder):
    imported = set().union(*map(imports, (ROOT / folder).rglob("*.py")))
    ours = {name for name in imported if name.startswith(("switchsum", "torch", *MAY_IMPORT))}
    assert ours
    assert not {name for name in ours if not name.startswith((folder, *MAY_IMPORT[folder]))}


def test_the_agents_packages_keep_their_order():
    paths = set((ROOT / "hostagent").rglob("*.py")) - {ROOT / "hostagent/__init__.py"}
    parts = {path: path.relative_to(ROOT / "hostagent").with_suffix("").parts[0] for path in paths}
    assert set(parts.values()) == set(AGENT_ORDER)
    for path, part in parts.items():
        assert agent_parts(path) <= set(AGENT_ORDER[AGENT_ORDER.index(part) :]), path


def test_switchsum_reaches_the_agent_through_ipc_alone():
    paths = (ROOT / "switchsum").rglob("*.py")
    others = {str(path.relative_to(ROOT)): agent_parts(path) - {"ipc"} for path in paths}
    assert {name: parts for name, parts in others.items() if parts} == STARTS_THE_AGENT

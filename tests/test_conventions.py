"""The rules for the code that ruff and import-linter cannot check."""

import ast
from collections import defaultdict

import pytest

from tests.support.slow import SLOW, TESTS

SOURCE = ["gateway", "kernels", "protocol", "worker", "src/tailrace"]


def nodes(paths, kind):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield f"{path.relative_to(TESTS.parent)}:{node.lineno}", node


@pytest.fixture(scope="module")
def classes():
    paths = {path.resolve() for name in SOURCE for path in (TESTS.parent / name).rglob("*.py")}
    found = dict(nodes(paths, ast.ClassDef))
    assert len(found) > 100
    return found


def test_every_public_class_has_a_docstring(classes):
    public = {place: node for place, node in classes.items() if not node.name.startswith("_")}
    assert [place for place, node in public.items() if not ast.get_docstring(node)] == []


def test_classes_share_a_name_only_if_they_implement_one_interface(classes):
    ours = {node.name for node in classes.values()}
    bases_by_name = defaultdict(dict)
    for place, node in classes.items():
        bases_by_name[node.name.lstrip("_")][place] = set(map(ast.unparse, node.bases))
    clashes = {
        name: list(bases)
        for name, bases in bases_by_name.items()
        if len(bases) > 1 and not ours.intersection(*bases.values())
    }
    assert clashes == {}


def test_nothing_imports_a_test_file():
    imports = nodes(TESTS.rglob("*.py"), ast.Import | ast.ImportFrom)
    words = ((place, ast.unparse(node).replace(".", " ").split()) for place, node in imports)
    assert [place for place, line in words if any(x.startswith("test_") for x in line)] == []


def test_every_path_listed_as_slow_exists():
    assert [name for name in SLOW if not (TESTS / name).exists()] == []

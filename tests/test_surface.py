"""The direction in which the package's parts rely on each other. What programs may rely on is in tests/release."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may import only those before it.
PARTS = (
    "util settings weights text ops runtime experts kv nn models engine protocols api convert tuning serve torch cli"
)


def imported(file):
    """The modules of the core, without the package's name."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.removeprefix("strata_core.") for name in names if name.startswith("strata_core.")}


def test_imports_run_one_way():
    order = PARTS.split()
    for file in (ROOT / "strata_core").rglob("*.py"):
        own = file.relative_to(ROOT / "strata_core").parts[0].removesuffix(".py")
        if not own.startswith("__"):
            assert {name.split(".")[0] for name in imported(file)} <= set(order[: order.index(own) + 1]), file


def test_no_modules_import_each_other():
    """An import inside a function, or only for type checking, counts too."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (ROOT / "strata_core").rglob("*.py")
    }

    def needs(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in names)

    TopologicalSorter({name: set(needs(file)) for name, file in files.items()}).prepare()  # its error lists the cycle


def test_plugins_import_only_the_interface():
    assert set().union(*map(imported, (ROOT / "backends").rglob("*.py"))) == {"runtime.interface"}

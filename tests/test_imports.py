import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "tire_torchrl"
# A module belongs to the longest name that is a prefix of its own, and may import from lower layers only.
LAYERS = [
    ["errors"],
    ["compat", "imports", "progress", "resources", "static_shapes"],
    ["transforms", "novelty.hashing"],
    ["models"],
    ["novelty"],
    ["envs", "rewards", "transforms.episode_statistics", "transforms.reward_shaping"],
    ["diagnostics", "vector_wrapper"],
    # The component library ends here.
    ["agents"],
    ["config"],
    ["storage"],
    ["config.command_line", "evaluation", "replay"],
    ["objectives"],
    ["training"],
    ["grid", "recipe_api", "report"],
    ["cli", "recipes"],
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
APPLICATION_DEPENDENCIES = {"tqdm", "tyro", "wandb"}
MODULE_PATHS = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, directory in ((PACKAGE, PACKAGE), (ROOT, ROOT / "recipes"))
    for path in sorted(directory.rglob("*.py"))
    if path != PACKAGE / "__init__.py"
}


def get_component(module):
    return max((name for name in RANKS if f"{module}.".startswith(f"{name}.")), key=len)


def iterate_imports(path):
    """Yield the dotted name of each import. For `from a import b` it is `a.b` if that is a module of the package."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name.removeprefix("tire_torchrl.") in MODULE_PATHS else node.module


@pytest.mark.parametrize("module", MODULE_PATHS)
def test_module_imports_come_from_lower_layers(module):
    component, violations = get_component(module), set()
    for name in iterate_imports(MODULE_PATHS[module]):
        package, _, imported = name.partition(".")
        assert package not in APPLICATION_DEPENDENCIES or RANKS[component] >= RANKS["config"]
        if name == "tire_torchrl":
            assert component == "recipes"
        elif package == "tire_torchrl":
            imported_component = get_component(imported)
            if imported_component != component and RANKS[imported_component] >= RANKS[component]:
                violations.add((module, imported))
    assert not violations

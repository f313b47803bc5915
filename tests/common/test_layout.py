"""Rules on what each part of the package may import and name, checked on its syntax trees."""

import ast

import pytest
import torch

from tests.support import ROOT, python

FOLDERS = ["common", "backends", "runtime", "ops", "distributed", "nn", "hf", "cli"]
HUGGING_FACE = {"transformers", "peft", "accelerate", "compressed_tensors", "huggingface_hub"}
TORCH_COMPAT = "twin8/common/torch_compat.py"

# A subclass customizes these by overriding them, which cannot be done from another file.
OVERRIDABLE = {"_apply", "_load_from_state_dict", "_save_to_state_dict"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


# An object's type cannot be read from the source, so its private attributes are known by name.
OF_MODULES = set(filter(is_private, dir(torch.nn.Module())))
PRIVATE_ATTRIBUTES = {
    *OF_MODULES,
    *filter(is_private, dir(torch.Tensor)),
    *("_schema", "_local_tensor", "_is_fsdp_managed_module", "_dynamo_marked_constant"),
}


@pytest.fixture(scope="module")
def trees():
    paths = sorted((ROOT / "twin8").rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in paths}


def imports_in(tree):
    """Full names, at any depth, with those given to `import_module` or `when_imported`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these checks"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = ast.unparse(node.func).rpartition(".")[2]
            if called in ("import_module", "__import__", "when_imported"):
                yield node.args[0].value


def imports_from_later_folders(folder, tree):
    later = FOLDERS[FOLDERS.index(folder) + 1 :]
    parts = ([*name.split("."), None] for name in imports_in(tree))
    return [each[1] for each in parts if each[0] == "twin8" and each[1] in later]


def names_bound_to_torch(tree):
    """`torch` itself, what is imported from it, and aliases such as `aten = torch.ops.aten`."""
    names = {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if getattr(node, "module", alias.name).partition(".")[0] == "torch":
                    names.add(alias.asname or alias.name)
        elif isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
            both_tuples = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            pairs = zip(target.elts, value.elts, strict=False) if both_tuples else [(target, value)]
            names |= {ast.unparse(name) for name, each in pairs if root_of(each) in names}
    return names


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def private_torch_names(tree):
    parts = (name.split(".") for name in imports_in(tree))
    found = {part for each in parts if each[0] == "torch" for part in each if is_private(part)}
    of_torch = names_bound_to_torch(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            # An ordinary class may have a `_base` or a `_grad` of its own.
            known = {"self": OF_MODULES, "super()": OF_MODULES - OVERRIDABLE}
            forbidden = known.get(ast.unparse(node.value), PRIVATE_ATTRIBUTES)
            if root_of(node) in of_torch or node.attr in forbidden:
                found.add(node.attr)
        elif isinstance(node, ast.keyword):
            found |= {node.arg} & PRIVATE_ATTRIBUTES
        elif isinstance(node, ast.Constant):
            found |= {node.value} & PRIVATE_ATTRIBUTES
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[0], getattr(node.args[1], "value", None)
            if root_of(owner) in of_torch and isinstance(name, str) and is_private(name):
                found.add(name)
    return found


def test_a_folder_imports_only_from_those_before_it(trees):
    inside = {path: path.split("/")[1] for path in trees if path.count("/") > 1}
    assert set(inside.values()) == set(FOLDERS)
    found = {path: imports_from_later_folders(inside[path], trees[path]) for path in inside}
    assert {path: names for path, names in found.items() if names} == {}


def test_only_hf_and_the_commands_import_hugging_face_libraries(trees):
    importers = {
        path.split("/")[1]
        for path, tree in trees.items()
        if any(name.partition(".")[0] in HUGGING_FACE for name in imports_in(tree))
    }
    assert importers - {"cli"} == {"hf"}


def test_plain_models_never_load_a_hugging_face_library():
    script = """
import sys, torch, twin8
twin8.convert(model := torch.nn.Sequential(torch.nn.Linear(8, 8)))
twin8.freeze(model)
print(*sys.modules)
"""
    loaded = set(python("-c", script).stdout.split())
    assert "twin8.hf" in loaded
    assert not loaded & HUGGING_FACE


def test_private_pytorch_names_are_only_in_torch_compat(trees):
    found = {path: private_torch_names(tree) for path, tree in trees.items()}
    assert found.pop(TORCH_COMPAT)
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "torch._C.Anything()",
        "import torch.nn.functional as F; F._canonical_mask",
        "x, aten = 1, torch.ops.aten; aten._to_copy",
        "hasattr(torch.ops.aten, '_to_copy')",
        "layer._forward_hooks",
        "layer._apply(f)",
        "self._buffers",
        "x._base",
        "vars(layer)['_modules']",
        "vars(layer).update(_buffers={})",
    ],
)
def test_each_way_to_name_something_private_is_found(source):
    assert private_torch_names(ast.parse(source))


@pytest.mark.parametrize(
    "source",
    [
        "import twin8.hf.conv1d",
        "from twin8 import hf",
        "def f():\n    from twin8.hf.conv1d import Conv1D",
        "importlib.import_module('twin8.hf.conv1d')",
    ],
)
def test_each_way_to_import_a_later_folder_is_found(source):
    assert imports_from_later_folders("nn", ast.parse(source)) == ["hf"]

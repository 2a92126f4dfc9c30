"""A kernel is cached under a hash of some files, so all that is compiled into it must be there."""

import ast
from functools import cache
from pathlib import Path

import bayesops
from bayesops._cpu import jit

PACKAGE = Path(bayesops.__file__).parent
PYTHON_CALLBACKS = {"_run_op"}  # compiled code finds these by name when it runs


@cache
def statements(path):
    return ast.parse(path.read_text("utf-8")).body


def file_of(module):
    path = PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")
    return path if path.exists() else None


def compiled_names(node):
    """Each name with its attribute, if any, leaving out annotations and `objmode` blocks."""
    if isinstance(node, ast.With) and "objmode" in ast.unparse(node.items[0]):
        return
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        yield node.value.id, node.attr
    elif isinstance(node, ast.Name):
        yield node.id, None
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from compiled_names(child)


def defines(statement, name):
    """An overload, which names its function in a decorator, counts as a definition too."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        overloads = (f"overload({name}" in ast.unparse(d) for d in statement.decorator_list)
        return statement.name == name or any(overloads)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return any((name, None) in compiled_names(target) for target in targets)


@cache
def definitions(path, name, attribute):
    """The package's statements, with their files, that a name in this file stands for."""
    found = [(path, statement) for statement in statements(path) if defines(statement, name)]
    imports = [s for s in statements(path) if isinstance(s, ast.ImportFrom)]
    for module, alias in ((s.module, alias) for s in imports for alias in s.names):
        if (alias.asname or alias.name) != name:
            continue
        if submodule := file_of(f"{module}.{alias.name}"):
            found += definitions(submodule, attribute, None)
        elif source := file_of(module):
            found += definitions(source, alias.name, attribute)
    return found


def files_compiled_into(path, function):
    seen, waiting = set(), [(path, function)]
    while waiting:
        file, statement = current = waiting.pop()
        is_decorator = file == Path(jit.__file__)
        if current not in seen and not is_decorator:
            seen.add(current)
            for name, attribute in set(compiled_names(statement)):
                if name not in PYTHON_CALLBACKS:
                    waiting += definitions(file, name, attribute)
    return {file for file, _ in seen}


def kernels():
    for path in PACKAGE.rglob("*.py"):
        if "@kernel" not in path.read_text("utf-8"):
            continue
        for node in (node for statement in statements(path) for node in ast.walk(statement)):
            decorators = map(ast.unparse, getattr(node, "decorator_list", []))
            if any(decorator.partition("(")[0] == "kernel" for decorator in decorators):
                yield path, node


def files_in_key(folder, monkeypatch):
    read = set()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: read.add(path) or b"")
        jit.source_digest.__wrapped__(folder)
    return read


def test_every_kernel_is_inside_its_key(monkeypatch):
    used = {(path, node.name): files_compiled_into(path, node) for path, node in kernels()}
    mixture = PACKAGE / "ops" / "mixture"
    reached = {mixture / "log_space.py", PACKAGE / "_cpu" / "special.py"}
    assert reached < used[mixture / "cpu.py", "evaluate"]
    outside = {
        kernel: files - files_in_key(kernel[0].parent, monkeypatch)
        for kernel, files in used.items()
    }
    assert not {kernel: files for kernel, files in outside.items() if files}

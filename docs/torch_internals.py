"""List from the source each patch that onemesh makes and each private name that it uses, with the reason.

    python docs/torch_internals.py            writes docs/torch-internals.md
    python docs/torch_internals.py PATH...    prints the rows of those files and folders

The reason for a patch is the first paragraph of its replacement's docstring, or else of the function that
makes it. That for a private name is the docstring of the nearest function, class or module that has one.
"""

import ast
import sys
from collections import defaultdict
from pathlib import Path

DOCS = Path(__file__).resolve().parent
SOURCE = DOCS.parent / "src" / "onemesh"
PAGE = DOCS / "torch-internals.md"
SCOPES = (ast.Module, ast.ClassDef, ast.FunctionDef)
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}
NO_REASON = "NO REASON"
HEAD = """# Patches and private names

`python docs/torch_internals.py` makes this page from the source, and a test keeps it current. Importing
onemesh patches nothing. A `Run`, a global tensor or a command makes the patches that it needs, through
`_torch/patches.py`. Paths are within `src/onemesh/`. Names are spelled as in that file, and `*` stands for
several. The tools' rows also have what they patch in Python, in other libraries and in onemesh itself.
"""


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_onemesh")


def summary(node):
    return " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())


def scoped(node, scopes=()):
    """Each node below `node`, with the module, classes and functions around it, innermost first."""
    scopes = (node, *scopes) if isinstance(node, SCOPES) else scopes
    for child in ast.iter_child_nodes(node):
        yield child, scopes
        yield from scoped(child, scopes)


def own_names(trees):
    """The names that onemesh itself defines."""
    names = set(NAMED_TUPLES)
    for node, scopes in (pair for tree in trees for pair in scoped(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name) and not isinstance(scopes[0], ast.FunctionDef):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return names


def patched(call):
    """What a call of one of the methods of `Patches` replaces; nothing for any other node."""
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.args):
        return []
    if not ast.unparse(call.func.value).lower().endswith("patches"):
        return []
    method, first = call.func.attr, ast.unparse(call.args[0])
    if method == "set":
        return [f"{first}.{keyword.arg or '*'}" for keyword in call.keywords]
    if method in ("wrap", "put"):
        name = call.args[1].value if isinstance(call.args[1], ast.Constant) else "*"
        return [f"{first}.{name}" if method == "wrap" else f"{first}[{name}]"]
    return [method.replace("_", " ")] if method.endswith(("kernels", "operators")) else []


def private(node, ours):
    """The private names of other libraries that a node uses."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        return [path for path in paths if path.startswith("torch") and any(map(is_private, path.split(".")))]
    if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
        return [] if node.attr == "_C" or ast.unparse(node.value) in ("sys", "os") else [node.attr]
    return []


def tables(paths):
    """The patches and the private names, each by file and reason."""
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in sorted(SOURCE.rglob("*.py"))}
    ours, patches, names = own_names(trees.values()), defaultdict(dict), defaultdict(dict)
    for path, tree in trees.items():
        if not any(map(path.is_relative_to, paths)):
            continue
        file = str(path.relative_to(SOURCE))
        reasons = {node.name: summary(node) for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        for node, scopes in scoped(tree):
            if found := patched(node):
                given = [*node.args[2:], *(keyword.value for keyword in node.keywords)]
                words = (getattr(x, "id", getattr(x, "attr", "")) for one in given for x in ast.walk(one))
                reason = next(filter(None, map(reasons.get, words)), summary(scopes[0]) or NO_REASON)
                patches[file, reason] |= dict.fromkeys(found)
            if found := private(node, ours):
                names[file, next(filter(None, map(summary, scopes)), NO_REASON)] |= dict.fromkeys(found)
    return patches, names


def page(paths=(SOURCE,)):
    parts = [HEAD]
    for title, table in zip(("Patches", "Private names"), tables(paths), strict=True):
        parts.append(f"## {title}\n\n| In | What | Why |\n|---|---|---|")
        for (file, reason), found in table.items():
            cells = [f"`{file}`", ", ".join(f"`{name}`" for name in found), reason]
            parts.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        parts.append("")
    return "\n".join(parts)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(page([Path(path).resolve() for path in sys.argv[1:]]).removeprefix(HEAD))
    else:
        PAGE.write_text(page(), encoding="utf-8")

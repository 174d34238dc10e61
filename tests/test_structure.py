"""The source stays easy to find one's way in: small folders, unique class names, real types."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_FILES = 16
MOST_UNTYPED = 0.15


def source_files():
    """Each once, though `neuralode` links to the other two folders."""
    found = {
        path.resolve()
        for folder in ("neuralode", "solvers", "adjoints")
        for pattern in ("*.py", "*.c", "*.h")
        for path in (ROOT / folder).rglob(pattern)
    }
    return sorted(found)


def sources():
    return [path.read_text() for path in source_files() if path.suffix == ".py"]


def nodes(texts):
    return [node for text in texts for node in ast.walk(ast.parse(text))]


def crowded_folders(paths):
    counts = Counter(path.parent for path in paths)
    return {folder: count for folder, count in counts.items() if count > MOST_FILES}


def repeated_classes(texts):
    counts = Counter(node.name for node in nodes(texts) if isinstance(node, ast.ClassDef))
    return sorted(name for name, count in counts.items() if count > 1)


def words(expression):
    """The names in an expression, with those inside quotes."""
    return set(re.findall(r"\w+", ast.unparse(expression)))


def aliases(texts):
    """Each module-level name that is given what may be a type, and the words in that type."""
    for text in texts:
        for statement in ast.parse(text).body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(name)], value=value)
                    | ast.AnnAssign(target=ast.Name(name), value=value)
                ) if isinstance(value, (ast.Name, ast.Attribute, ast.Subscript, ast.BinOp)):
                    yield name, words(value)


def untyped_share(texts):
    """The share of annotations that mention `Any`, directly or through aliases."""
    loose, definitions = {"Any"}, list(aliases(texts))
    while more := {name for name, used in definitions if used & loose} - loose:
        loose |= more
    annotations = [
        annotation
        for node in nodes(texts)
        if (annotation := getattr(node, "annotation", None) or getattr(node, "returns", None))
    ]
    return sum(bool(words(annotation) & loose) for annotation in annotations) / len(annotations)


def test_a_crowded_folder_is_found():
    full = [Path("a", f"{k}.py") for k in range(MOST_FILES)]
    assert crowded_folders([*full, Path("a/b/0.py")]) == {}
    assert crowded_folders([*full, Path("a/more.py")]) == {Path("a"): MOST_FILES + 1}


def test_no_folder_is_crowded():
    paths = source_files()
    assert ROOT.resolve() / "solvers" / "methods" / "tsit5.py" in paths
    assert crowded_folders(paths) == {}


def test_a_repeated_class_is_found():
    assert repeated_classes(["class A: ...\nclass B: ...", "def f():\n class A: ..."]) == ["A"]


def test_each_class_name_has_one_meaning():
    assert repeated_classes(sources()) == []


def test_any_is_counted_through_aliases_and_quotes():
    texts = [
        "Batch: TypeAlias = list[Array] | None\nShape = tuple[int, ...]",
        "Array = typing.Any\nsize: int = 1",
        "def f(a: Any, b: 'Array', c: dict[str, Batch], d: Shape, e) -> Anything: ...",
    ]
    assert untyped_share(texts) == 3 / 7


def test_few_annotations_are_any():
    assert untyped_share(sources()) < MOST_UNTYPED

"""Fails if a function in the source has a cyclomatic complexity above the limit, by radon's count."""

import ast
import sys
from pathlib import Path

from radon.visitors import ComplexityVisitor

MAX_COMPLEXITY = 15

violations = [
    f"{path}:{node.lineno}: {node.name} has a complexity of {function.complexity}, above {MAX_COMPLEXITY}"
    for path in sorted(Path(sys.argv[1]).rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_bytes()))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for function in ComplexityVisitor.from_ast(node).functions
    if function.complexity > MAX_COMPLEXITY
]
sys.exit("\n".join(violations) or None)

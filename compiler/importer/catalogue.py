"""The table of supported ONNX operators in docs/operators.md."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import onnx

from compiler.importer.converters import CONVERTERS
from compiler.importer.onnx_to_relax import is_supported
from compiler.onnx_tools.own_operators import DOMAIN


def markdown() -> Iterator[str]:
    kinds = defaultdict(set, {domain: set(CONVERTERS[domain]) for domain in CONVERTERS.keys() - {"ai.onnx", DOMAIN}})
    for schema in onnx.defs.get_all_schemas():
        if "training" not in schema.domain:
            kinds[schema.domain].add(schema.name)
    yield "| Domain | Supported | Refused |\n|---|---|---|"
    for domain in sorted(kinds):
        nodes = [onnx.helper.make_node(kind, [], [], domain=domain) for kind in sorted(kinds[domain], key=str.lower)]
        supported = [node.op_type for node in nodes if is_supported(node, onnx.defs.onnx_opset_version())]
        refused = [node.op_type for node in nodes if node.op_type not in supported]
        yield f"| `{domain or 'ai.onnx'}` | {', '.join(supported)} | {', '.join(refused) or 'Any other'} |"


if __name__ == "__main__":
    print("\n".join(markdown()))

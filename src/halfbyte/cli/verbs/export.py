import halfbyte
from halfbyte.cli.display import Facts, say, show, size
from halfbyte.cli.options import File, Json, Output


def export(file: File, output: Output, json: Json = False) -> None:
    """Write the same integers as plain int8 QDQ, for old runtimes and NPU toolchains.

    \b
    halfbyte export r18.onnx -o r18-int8.onnx
    """
    result = halfbyte.export(file, output)
    opset = next(entry.version for entry in result.to_onnx().opset_import if not entry.domain)
    show({"output": str(output), "bytes": len(result.content), "opset": opset}, _show, json)


def _show(facts: Facts) -> None:
    say(f"Wrote {facts['output']}: {size(facts['bytes'])}, int8 QDQ, opset {facts['opset']}")

import halfbyte
from halfbyte.cli.display import Facts, say, show, size
from halfbyte.cli.options import File, Json, Output


def export(file: File, output: Output, json: Json = False) -> None:
    """Write the same integers as plain int8 QDQ, for old runtimes and NPU toolchains.

    \b
    halfbyte export r18.onnx -o r18-int8.onnx
    """
    from halfbyte.targets import target_for

    content = halfbyte.export(file, output).content
    facts = target_for(output).describe(content)
    show({"output": str(output), "bytes": len(content), **facts}, _show, json)


def _show(facts: Facts) -> None:
    output, count, form = map(facts.pop, ("output", "bytes", "form"))
    say(f"Wrote {output}: {size(count)}, {form}" + "".join(f", {k} {x}" for k, x in facts.items()))

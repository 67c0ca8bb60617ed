from dataclasses import asdict

import halfbyte
from halfbyte.cli.display import Facts, say, show, size, table
from halfbyte.cli.options import File, Json


def inspect(file: File, json: Json = False) -> None:
    """List layers, bits, bytes, and which layers get integer kernels.

    \b
    halfbyte inspect r18.onnx
    """
    show(asdict(halfbyte.inspect(file)), _show, json)


def _show(facts: Facts) -> None:
    rows = (
        (
            layer["name"],
            "x".join(map(str, layer["shape"])),
            f"{layer['weight_bits']:.3g}",
            layer["grid"],
            f"{layer['input_bits']:.3g}",
            f"{layer['bytes']:,}",
            "integer" if layer["integer_kernel"] else "float",
        )
        for layer in facts["layers"]
    )
    table(("layer", "shape", "W bits", "grid", "A bits", "bytes", "kernel"), rows)
    integer = sum(layer["integer_kernel"] for layer in facts["layers"])
    say(
        f"{size(facts['bytes'])}; {integer} of {len(facts['layers'])} layers run on integer "
        "kernels in ONNX Runtime"
    )

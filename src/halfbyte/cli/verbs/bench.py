from typing import Any

import halfbyte
from halfbyte.api.options import Bench
from halfbyte.cli.display import Facts, say, show, table
from halfbyte.cli.options import File, Json, with_options


@with_options(Bench)
def bench(file: File, json: Json = False, **options: Any) -> None:
    """Time a file in the engine, in ONNX Runtime, and in OpenVINO if it is installed.

    \b
    halfbyte bench r18.onnx --threads 1 --layers
    """
    show(dict(halfbyte.bench(file, **options)), _show, json)


def _show(facts: Facts) -> None:
    if steps := facts.get("layers"):
        rows = (
            (
                x["name"],
                x["kernel"],
                f"{x['milliseconds']:.3f}",
                f"{x['share_of_peak']:.0%}" if x["products"] else "",
            )
            for x in steps
        )
        table(("layer", "kernel", "ms", "of peak"), rows)
        say(f"Measured peak: {facts['peak_products'] / 1e9:.0f} G products a second.")
    shapes = ", ".join("x".join(map(str, shape)) for shape in facts["inputs"].values())
    say(f"{facts['processor']} ({facts['instructions']})")
    say(f"Threads: {facts['threads']}, input: {shapes}")
    own = facts["milliseconds"]["halfbyte"]
    for name, milliseconds in facts["milliseconds"].items():
        ratio = "" if name == "halfbyte" else f"  {milliseconds / own:.2f}x halfbyte's time"
        say(f"{name:<13}{milliseconds:9.3f} ms{ratio}")

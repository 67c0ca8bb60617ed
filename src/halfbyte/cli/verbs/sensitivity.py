from dataclasses import asdict
from typing import Any

import halfbyte
from halfbyte.api.options import Rank
from halfbyte.cli.display import Facts, progress_bars, say, show, table, unit
from halfbyte.cli.options import Json, Model, with_options
from halfbyte.cli.process import prepare_for_long_work


@with_options(Rank)
def sensitivity(model: Model, json: Json = False, **options: Any) -> None:
    """Quantize each layer alone, and rank the layers by what that costs.

    \b
    halfbyte sensitivity resnet18.onnx --data photos/ --weights 3
    """
    prepare_for_long_work(options["device"])
    with progress_bars() as progress:
        result = halfbyte.sensitivity(model, progress=progress, **options)
    show(asdict(result), _show, json)


def _show(facts: Facts) -> None:
    by_kl = facts["layers"][0]["kl"] is not None
    rows = (
        (
            layer["name"],
            f"{layer['weights']:,}",
            f"{layer['drop']:.2f} ± {layer['uncertainty']:.2f}",
            f"{layer['kl']:.5f}" if by_kl else f"{layer['snr_db']:.1f}",
        )
        for layer in facts["layers"]
    )
    table(("layer", "weights", "drop", "KL" if by_kl else "SNR dB"), rows)
    say(
        f"Most sensitive first, by {facts['ranked_by']} on {facts['samples']} samples. "
        f"Drop is in {unit(facts['measure'])}, with its 95% interval."
    )
    if rest := facts["estimated"]:
        shares = ((x["name"], f"{x['weights']:,}", f"{x['share']:.1%}") for x in rest)
        table(("other layers", "weights", "estimated loss"), shares)
        say(
            f"These {len(rest)} are estimates, as a share of the worst layer's loss. "
            "--exact measures them too."
        )

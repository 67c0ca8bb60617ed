from typing import Any

import halfbyte
from halfbyte.api.options import Evolve
from halfbyte.cli.display import Facts, checks, drop, figures, progress_bars, say, show, size
from halfbyte.cli.options import File, Json, Output, with_options
from halfbyte.cli.outputs import OutputFile
from halfbyte.cli.process import prepare_for_long_work

_ENDINGS = {
    "finished": "",
    "time": ", when time was up",
    "max-drop": ", before --max-drop broke",
    "interrupted": ", when interrupted; the same command resumes",
}


@with_options(Evolve)
def evolve(file: File, output: Output, json: Json = False, **options: Any) -> int:
    """Improve a halfbyte or QDQ file, keeping its size. After a kill, the same command resumes.

    \b
    halfbyte evolve int4.onnx --reference resnet18.onnx --data photos/ -o better.onnx
    """
    written = OutputFile(output, file, options)
    checkpoint = output.with_name(f"{output.name}.halfbyte-checkpoint")
    prepare_for_long_work(options["device"])
    with progress_bars() as progress:
        result = halfbyte.evolve(file, checkpoint=checkpoint, progress=progress, **options)
    facts = {**written.save(result), **result.findings}
    if not (interrupted := facts["stopped"] == "interrupted"):
        checkpoint.unlink(missing_ok=True)
    show(facts, _show, json)
    return 130 if interrupted else int("report_error" in facts)


def _show(facts: Facts) -> None:
    say(
        f"Wrote {facts['output']} ({size(facts['bytes'])}) after {facts['steps']} steps in "
        f"{facts['seconds']:.0f} s{_ENDINGS[facts['stopped']]}"
    )
    held_back = facts["held_back"]
    where = f"{held_back} held-back samples" if held_back else "the samples selected on"
    if facts["gained"]:
        say(f"On {where}: {figures(facts['before'])} -> {figures(facts['after'])}")
    else:
        say(f"Nothing was gained on {where} ({figures(facts['before'])}): the file is unchanged")
    say(drop(facts["after"]["drop"]))
    checks(facts)

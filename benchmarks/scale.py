"""Time and peak memory at large sizes, each beside a smaller run of the same job."""

import itertools
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from accuracy import RESNET18
from protocol import measure, print_header, print_row

from halfbyte.data.folders import find_images

SMALL = "timm/mobilenetv3_small_100.lamb_in1k"


def main(data: Annotated[Path, typer.Argument(help="Holds imagenet/.")]) -> None:
    print_header("job", "seconds", "peak GB")
    with tempfile.TemporaryDirectory() as scratch:
        photos, output = data / "imagenet/calibration", Path(scratch, "out.onnx")

        def row(job: str, *command: object) -> None:
            seconds, peak = measure(["-m", "halfbyte", *command])
            print_row([job, f"{seconds:.0f}", f"{peak:.1f}"])

        for count in (10, 100):
            options = f"--data={photos}", f"--samples={count}", "--crop=1024", f"--output={output}"
            row(
                f"quantize ResNet-18 on {count} images of 1024×1024", "quantize", RESNET18, *options
            )
        measure(
            ["-m", "halfbyte", "quantize", SMALL, "--samples=32", "--allow-collapse", "-o", output]
        )
        for count in (1300, 13000):
            (folder := Path(scratch, str(count))).mkdir()
            images = itertools.islice(itertools.cycle(find_images(photos)), count)
            for index, image in enumerate(images):
                (folder / f"{index}.jpg").symlink_to(image.resolve())
            (folder / "labels.txt").write_text("".join(f"{k}.jpg 0\n" for k in range(count)))
            row(
                f"evaluate MobileNetV3-small on {count} images",
                "evaluate",
                output,
                "--data",
                folder,
            )


if __name__ == "__main__":
    typer.run(main)

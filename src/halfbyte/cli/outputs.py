"""The ONNX file that `quantize` and `evolve` write."""

import time
from pathlib import Path
from typing import Any

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.files import check_output
from halfbyte.cli.display import Facts


class OutputFile:
    """Refuses now, before any long work, a name that cannot or must not be written."""

    def __init__(self, path: Path, model: str | Path, options: dict[str, Any]) -> None:
        self._path, self._started = path, time.perf_counter()
        from halfbyte.api.sources import check_data, input_files
        from halfbyte.onnxkit.files import check_onnx_name

        check_data(*(data := [options["data"], options.get("eval_data")]))
        files = input_files(*data, metric=options["metric"])
        check_output(path, [model, options.get("reference", model), *files])
        check_onnx_name(path)
        if options["report"] and options["report"].resolve() == path.resolve():
            raise HalfbyteError(f"--report and -o are both {path}; give two names")

    def save(self, result: Any) -> Facts:
        result.save(self._path)
        seconds = round(time.perf_counter() - self._started, 1)
        return {"output": str(self._path), "bytes": len(result.content), "seconds": seconds}

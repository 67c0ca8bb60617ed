import halfbyte  # First, so that telemetry is off before anything loads ONNX Runtime.

# isort: split
import onnx
import pytest
from hypothesis import settings
from models import Residual, exported, pictures, settled

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def residual():
    return exported(settled(Residual))


@pytest.fixture(scope="session")
def quantized(residual):
    return halfbyte.quantize(residual, pictures(96), samples=64)


@pytest.fixture(scope="session")
def mixed():
    """A model wide enough for mixed widths to pay, and its quantized form."""
    model = exported(settled(Residual, width=128))
    return model, halfbyte.quantize(model, pictures(96), samples=64, weights=3, activations=4)


@pytest.fixture
def model_file(residual, tmp_path):
    onnx.save(residual, tmp_path / "float.onnx")
    return tmp_path / "float.onnx"

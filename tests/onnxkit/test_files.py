"""Opening ONNX files, and what `export` refuses to write."""

import numpy as np
import pytest
from models import parsed, run
from onnx.external_data_helper import set_external_data
from onnx.numpy_helper import from_array, to_array

import halfbyte
from halfbyte.format import writer
from halfbyte.onnxkit import files as onnx_files
from halfbyte.onnxkit.files import read_onnx, standardized

WEIGHT = np.arange(6, dtype="f4").reshape(2, 3)
X = np.ones((1, 2), "f4")


def product():
    return parsed("g (float[N, 2] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=WEIGHT)


def move_out(tensor, folder, location):
    (folder / location).write_bytes(tensor.raw_data)
    set_external_data(tensor, location)
    tensor.ClearField("raw_data")


@pytest.fixture
def snapshot(tmp_path):
    """A model in the hub's cache, where it and its data are links into one folder."""
    folder, blobs = tmp_path / "repo/snapshots/0a", tmp_path / "repo/blobs"
    folder.mkdir(parents=True)
    blobs.mkdir()
    move_out((model := product()).graph.initializer[0], blobs, "data")
    (blobs / "data").rename(blobs / "2c")
    (blobs / "1b").write_bytes(model.SerializeToString())
    (folder / "model.onnx").symlink_to("../../blobs/1b")
    (folder / "data").symlink_to("../../blobs/2c")
    return folder / "model.onnx"


def relink(tmp_path, place):
    (target := tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "repo/blobs/2c").rename(target)
    (tmp_path / "repo/blobs/2c").symlink_to(target)


@pytest.mark.parametrize("place", ["repo/blobs/3d", "blobs/3d/3d4e"])
def test_the_hubs_cache_is_read(snapshot, tmp_path, place):
    relink(tmp_path, place)
    model, files = read_onnx(snapshot)
    np.testing.assert_array_equal(to_array(model.graph.initializer[0]), WEIGHT)
    assert files == (tmp_path / "repo/blobs/1b", tmp_path / place)


@pytest.mark.parametrize("place", ["secret", "repo/secret", "other/blobs/2c"])
def test_a_link_out_of_the_cache_is_refused(snapshot, tmp_path, place):
    relink(tmp_path, place)
    with pytest.raises(halfbyte.HalfbyteError, match="outside the model's folder"):
        read_onnx(snapshot)


def test_external_data_counts_wherever_it_is_in_the_model(tmp_path, monkeypatch):
    model = parsed(
        """g (float[N, 2] x) => (float[N, 3] y) { c = Constant<value = float {0}>() y = If<
        then_branch = t () => (float[N, 3] p) { m = MatMul(x, w) p = Add(m, c) },
        else_branch = e () => (float[N, 3] q) { q = MatMul(x, s) }>(yes) }""",
        yes=True,
    )
    constant, branch = (node.attribute[0] for node in model.graph.node)
    constant.t.CopyFrom(from_array(np.float32(1)))
    branch.g.initializer.append(from_array(WEIGHT, "w"))
    sparse = model.graph.sparse_initializer.add(dims=[2, 3])
    sparse.values.CopyFrom(from_array(np.float32([7]), "s"))
    sparse.indices.CopyFrom(from_array(np.int64([[1, 2]])))
    for name, tensor in {"a": constant.t, "b": branch.g.initializer[0], "c": sparse.values}.items():
        move_out(tensor, tmp_path, name)
    size = (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    loaded, files = read_onnx(path)
    assert {file.name for file in files} == {"m.onnx", "a", "b", "c"}
    assert run(loaded, X).tolist() == [[4, 6, 8]]
    assert to_array(loaded.graph.initializer[-1]).tolist() == [[0, 0, 0], [0, 0, 7]]
    with pytest.raises(halfbyte.HalfbyteError, match="external data is not loaded"):
        standardized(model)
    monkeypatch.setattr(onnx_files, "MAX_MODEL_BYTES", size + 31)
    with pytest.raises(halfbyte.HalfbyteError, match="limited to"):
        read_onnx(path)


def test_external_data_that_is_cut_short_is_refused(snapshot, tmp_path):
    (tmp_path / "repo/blobs/2c").write_bytes(bytes(8))
    with pytest.raises(halfbyte.HalfbyteError, match="cut short"):
        read_onnx(snapshot)


def test_the_standard_domain_has_one_spelling():
    model = product()
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    standardized(model)
    assert model.opset_import[0].domain == model.graph.node[0].domain == ""


def test_names_must_be_text_but_remarks_need_not(tmp_path):
    model, path = product(), tmp_path / "m.onnx"
    model.doc_string = "remark"
    path.write_bytes(model.SerializeToString().replace(b"remark", b"rem\xe1rk"))
    assert run(read_onnx(path)[0], X).tolist() == [[3, 5, 7]]
    path.write_bytes(model.SerializeToString().replace(b"MatMul", b"M\xe1tMul"))
    with pytest.raises(halfbyte.HalfbyteError, match="damaged"):
        read_onnx(path)


@pytest.mark.parametrize("name", ["k.tflite", "k.ENGINE", "k.h", "k.pt"])
def test_export_refuses_the_name_of_another_format(quantized, tmp_path, name):
    with pytest.raises(halfbyte.HalfbyteError, match="writes ONNX"):
        halfbyte.export(quantized, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_an_export_that_differs_from_its_source_is_not_written(quantized, tmp_path, monkeypatch):
    def spoiled(records, packed, write=writer.write):
        model = write(records, packed)
        next(node for node in model.graph.node if node.op_type == "Add").op_type = "Sub"
        return model

    monkeypatch.setattr(writer, "write", spoiled)
    with pytest.raises(halfbyte.HalfbyteError, match="does not give the file's results"):
        halfbyte.export(quantized, tmp_path / "plain.onnx")
    assert not list(tmp_path.iterdir())

"""A file chooses no code that runs, and a failed save destroys nothing."""

import io
import json
import os
import zipfile
from pathlib import Path

import pytest
import torch

import qops
from tests.quantizer.graphs import conv

PRINT = "print('from the file')"


@pytest.fixture(scope="module")
def quantized():
    return qops.quantize(conv(), [torch.rand(2, 4, 8, 8)])


@pytest.fixture(params=["second release", "current"])
def data(request, quantized):
    if request.param == "second release":
        return torch.load(Path(__file__).with_name("models_v2.pt"))["depthwise"]["file"]
    qops.save(quantized, file := io.BytesIO())
    return file.getvalue()


def edited(data, key, change):
    """With `change` applied to each list that stands under `key` in the file's JSON."""

    def visit(value):
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, list | tuple):
            if len(value) == 2 and value[0] == key and isinstance(value[1], list):
                change(value[1])
            else:
                for item in value:
                    visit(item)

    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new := io.BytesIO(), "w") as out:
        visit(header := json.loads(old.read("model.json")))
        for name in old.namelist():
            out.writestr(name, json.dumps(header) if name == "model.json" else old.read(name))
    assert new.getvalue() != data
    return io.BytesIO(new.getvalue())


def node(name, op, target, *args, **kwargs):
    return [name, op, target, {"tuple": list(args)}, {"dict": list(kwargs.items())}, {}]


def call(target, *args, **kwargs):
    return node("planted", "call_function", target, *args, **kwargs)


STRUCTURE = {"structure": ["dict", [f"'+str({PRINT})+'"], [{"structure": None}]]}
METHOD = node("method", "get_attr", "print_readable")


@pytest.mark.parametrize(
    "conditions",
    [["1 # '''", f"''' and {PRINT} #'''"], ["'''a\n'''"], [PRINT], ["torch.load(1)"]],
)
def test_a_condition_is_about_sizes(data, conditions, capsys):
    with pytest.raises(ValueError, match="damaged"):
        qops.load(edited(data, "conditions", lambda found: found.extend(conditions)))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "planted",
    [
        [call("aten.alias.default", STRUCTURE)],
        [call("aten.alias.default", {"dict": [[STRUCTURE, 1]]})],
        [call("aten.alias.default", **{f"x={PRINT},y": 1})],
        [METHOD],
        [METHOD, call("higher_order.wrap", {"node": "method"})],
        [call("higher_order.cond", True, "print", "print", [])],
        [call("aten._print.default", "from the file")],
        [call("aten.from_file.default", "secret")],
        [call("aten.relu.default.overloadpacket.default")],
        [call("aten._print.default._overloadpacket.default", "from the file")],
        [call("prim.Print.default", "from the file")],
        [call("inductor._reinterpret_tensor.default")],
        [call("getattr", "text", "__class__")],
        [node("planted", "call_method", "print_readable")],
        [node("planted", "get_attr", f'a"); {PRINT}; ("')],
    ],
)
def test_a_graph_holds_only_what_is_allowed(data, planted, capsys):
    def plant(rows):
        rows[-1:-1] = planted

    with pytest.raises(ValueError, match="damaged"):
        qops.load(edited(data, "graph", plant))
    assert not capsys.readouterr().out


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_keeps_the_old_file(quantized, failure, tmp_path, monkeypatch):
    def fail(_):
        raise failure

    (path := tmp_path / "model.qops").write_bytes(b"the old model")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        qops.save(quantized, path)
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"the old model")]


def test_saving_keeps_a_link_and_the_permissions(quantized, tmp_path):
    (path := tmp_path / "model.qops").touch(0o600)
    (link := tmp_path / "latest.qops").symlink_to(path)
    qops.save(quantized, link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert torch.equal(qops.load(path)(x := torch.rand(1, 4, 5, 5)), quantized(x))


@pytest.mark.parametrize("name", ["model.json", "tensors/0"])
def test_a_file_that_would_inflate_is_refused_unread(data, name, monkeypatch):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new := io.BytesIO(), "w") as out:
        for each in old.namelist():
            out.writestr(each, old.read(each) + b" " * 2**25 * (each == name), zipfile.ZIP_DEFLATED)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(ValueError, match="would unpack to"):
        qops.load(new)


def test_bytes_and_pipes_load_and_text_is_named(quantized, tmp_path):
    qops.save(quantized, path := tmp_path / "model.qops")
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        qops.save(quantized, pipe)
    with open(reading, "rb") as pipe:
        for loaded in (qops.load(pipe), qops.load(path.read_bytes())):
            assert torch.equal(loaded(x := torch.rand(1, 4, 5, 5)), quantized(x))
    with path.open() as text, pytest.raises(TypeError, match="file must be a path or a binary"):
        qops.load(text)

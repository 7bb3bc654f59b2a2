"""State dicts, pickles and qops's own files."""

import copy
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import qops
from inductor_patterns import explain
from qops.quantizer.storage.recipes import VERSION
from tests.contract import unfused
from tests.quantizer import stored
from tests.quantizer.graphs import conv, sqnr

HERE = Path(__file__).parent

pytestmark = [pytest.mark.filterwarnings("ignore:these modules do not trace"), pytest.mark.slow]


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def nearly(a, b):
    """Another processor may round a few ties the other way."""
    assert sqnr(a, b) > 45


def saved(model):
    qops.save(model, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def image():
    return torch.rand(2, 3, 8, 8)


@pytest.mark.parametrize("name", stored.FIRST_RELEASE)
@pytest.mark.oldest
def test_state_dicts_of_the_first_release(name):
    fixture = torch.load(HERE / "state_dicts_v1.pt")
    build, options = stored.FIRST_RELEASE[name]
    quantized = qops.quantize(build(), [3 * fixture["x"]], **options)
    quantized.load_state_dict(fixture[name]["state"])
    nearly(fixture[name]["result"], quantized(fixture["x"]))
    same(copy.deepcopy(quantized)(fixture["x"]), quantized(fixture["x"]))


def test_a_pickle_of_the_first_release():
    fixture = torch.load(HERE / "state_dicts_v1.pt")
    quantized = torch.load(HERE / "pickle_v0.pt", weights_only=False)
    nearly(fixture["residual"]["result"], quantized(fixture["x"]))


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("residual", None), ("padded", None), ("dynamic", None), ("picky", stored.Picky)],
)
@pytest.mark.oldest
def test_files_and_pickles_of_version_1(name, architecture):
    fixture = torch.load(HERE / "models_v1.pt")[name]
    loaded = qops.load(io.BytesIO(fixture["file"]), architecture and architecture())
    for model in (loaded, pickle.loads(fixture["pickle"])):
        for x, result in fixture["calls"]:
            nearly(result, model(x))


@pytest.mark.filterwarnings("ignore::qops.QuantizationWarning")
@pytest.mark.parametrize("name", stored.EVERY_VERSION)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.long(but=["*-merged", "*-words"])
def test_every_version_keeps_its_answers(version, name):
    fixture = torch.load(HERE / f"every_version_v{version}.pt")[name]
    build, options = stored.EVERY_VERSION[name]
    models = [qops.quantize(build(), [x for x, _ in fixture["calls"]], **options)]
    models[0].load_state_dict(fixture["state"])
    models += [qops.load(saved(models[0]), build())]
    if "file" in fixture:
        models += [qops.load(io.BytesIO(fixture["file"]), build())]
    if "pickle" in fixture:
        models += [pickle.loads(fixture["pickle"])]
    for model in models:
        for x, result in fixture["calls"]:
            nearly(result, unfused(model, x))  # As the answers were made.


@pytest.mark.filterwarnings("ignore::qops.QuantizationWarning")
@pytest.mark.parametrize("name", stored.SECOND_RELEASE)
@pytest.mark.long(but=["picky", "noting"])
def test_what_the_second_release_stored(name):
    fixture = torch.load(HERE / "models_v2.pt")[name]
    build, options = stored.SECOND_RELEASE[name]
    models = [qops.quantize(build(), [x for x, _ in fixture["calls"]], **options)]
    models[0].load_state_dict(fixture["state"])
    models += [qops.load(fixture["file"], build()), pickle.loads(fixture["pickle"])]
    # What they then store is in the new format.
    models += [qops.load(saved(models[0]), build()), pickle.loads(pickle.dumps(models[1]))]
    if name != "picky":
        models += [alone := qops.load(fixture["file"]), qops.load(saved(alone), build())]
    if name != "noting":  # Its side effect keeps a new trace from being made.
        models += [qops.quantize(build(), [3 * x for x, _ in fixture["calls"]], **options)]
        models[-1].load_state_dict(models[0].state_dict())
    for model in models:
        assert {int(v) for k, v in model.state_dict().items() if "qops_version" in k} == {VERSION}
        for x, result in fixture["calls"]:
            nearly(result, model(x))
    if "branch" in fixture:
        for model in models[:3]:
            nearly(fixture["branch"][1], model(fixture["branch"][0]))


@pytest.mark.filterwarnings("ignore::qops.QuantizationWarning")
@pytest.mark.parametrize("name", stored.THIRD_FORMAT)
@pytest.mark.long(but=["pyramid"])
@pytest.mark.oldest
def test_what_the_third_format_stored(name):
    fixture = torch.load(HERE / "models_v3.pt")[name]
    build, options = stored.SECOND_RELEASE[name]
    models = [qops.quantize(build(), [x for x, _ in fixture["calls"]], **options)]
    models[0].load_state_dict(fixture["state"])
    models += [qops.load(fixture["file"], build()), pickle.loads(fixture["pickle"])]
    if name != "picky":
        models += [qops.load(fixture["file"])]
    for model in models:
        for x, result in fixture["calls"]:
            nearly(result, model(x))


def test_a_newer_state_dict_is_refused(image):
    quantized = qops.quantize(nn.Conv2d(3, 4, 1), [image])
    state = quantized.state_dict() | {"qops_version": torch.tensor(VERSION + 1)}
    with pytest.raises(RuntimeError, match="from a newer qops"):
        quantized.load_state_dict(state)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        through_torch_save,
        lambda model: qops.load(saved(model)),
    ],
    ids=["copy", "deepcopy", "pickle", "torch.save", "qops.save"],
)
@pytest.mark.parametrize("build", [lambda: nn.Conv2d(3, 4, 1), stored.Residual])
@pytest.mark.long(but=["Residual-deepcopy", "Residual-pickle", "Residual-qops.save"])
def test_a_copy_is_the_same_model(duplicate, build, image):
    quantized = qops.quantize(build(), [image])
    twin = duplicate(duplicate(quantized))
    same(twin(image[:1, :, :5]), quantized(image[:1, :, :5]))
    same(twin.state_dict(), quantized.state_dict())
    assert explain(twin, image) == explain(quantized, image)
    assert explain(twin, image).int8_share == 1


def test_safetensors_takes_the_state_dict(image):
    safetensors = pytest.importorskip("safetensors.torch")
    quantized, other = (qops.quantize(stored.Residual(), [image]) for _ in range(2))
    other.load_state_dict(safetensors.load(safetensors.save(quantized.state_dict())))
    same(other(image), quantized(image))


@pytest.mark.long
def test_a_file_opens_in_a_new_process_without_the_model(tmp_path, image):
    quantized = qops.quantize(stored.Padded(), [image])
    qops.save(quantized, tmp_path / "model.qops")
    torch.save(odd := torch.rand(1, 3, 13, 24), tmp_path / "x.pt")
    program = (
        "import qops, torch, inductor_patterns\n"
        "model, x = qops.load('model.qops'), torch.load('x.pt')\n"
        "torch.save((model(x), inductor_patterns.explain(model, x).int8_share), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    same(torch.load(tmp_path / "y.pt"), (quantized(odd), 1.0))


def test_a_file_holds_no_float_weights():
    model = nn.Sequential(conv(64, 64), nn.BatchNorm2d(64), conv(64, 64))
    size = len(saved(qops.quantize(model, [torch.rand(1, 64, 4, 4)])).getvalue())
    assert size < 1.2 * sum(each.numel() for each in model.parameters())


def test_an_architecture_gives_a_file_its_class_and_other_branches(image):
    quantized = qops.quantize(stored.Padded(), [image], dynamic_shapes=False)
    file, other = saved(quantized), torch.rand(1, 3, 11, 16)
    with pytest.raises(ValueError, match=r"x.shape\[0\] == 2.*qops.load\(file, model\)"):
        qops.load(file)(other)
    with torch.device("meta"):
        architecture = stored.Padded()
    loaded = qops.load(file, architecture)
    assert isinstance(loaded, stored.Padded)
    same(loaded(other), quantized(other))
    with pytest.raises(ValueError, match="not the file's architecture"):
        qops.load(file, stored.Boxes())


def test_only_untraced_parts_need_the_architecture(image):
    quantized = qops.quantize(stored.Picky(), [image, image / 4])
    file = saved(quantized)
    with pytest.raises(ValueError, match="needs its architecture"):
        qops.load(file)
    for twin in (qops.load(file, stored.Picky()), through_torch_save(quantized)):
        for x in (image, image / 4):
            same(twin(x), quantized(x))


def rewritten(data, change):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new := io.BytesIO(), "w") as out:
        for name in old.namelist():
            out.writestr(name, change(old.read(name)) if name == "model.json" else old.read(name))
    return new.getvalue()


def flipped(data):
    entry = max(zipfile.ZipFile(io.BytesIO(data)).infolist()[1:], key=lambda e: e.file_size)
    place = entry.header_offset + 60
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (flipped, "damaged"),
        (lambda data: (HERE / "pickle_v0.pt").read_bytes(), "not from qops.save"),
        (
            lambda d: rewritten(d, lambda t: json.dumps(json.loads(t) | {"version": VERSION + 1})),
            "newer qops",
        ),
        (
            lambda d: rewritten(d, lambda t: t.replace(b"aten.relu.", b"other.relu.")),
            "needs the op",
        ),
        (
            lambda d: rewritten(d, lambda t: t.replace(b"x.shape[1]", b"print(1)")),
            "not a condition",
        ),
    ],
)
def test_a_bad_file_says_so(damage, message, image):
    data = saved(qops.quantize(stored.Residual(), [image], dynamic_shapes=False)).getvalue()
    with pytest.raises(ValueError, match=message):
        qops.load(io.BytesIO(damage(data)))


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"model must come from qops\.quantize"):
        qops.save(conv(), tmp_path / "model.qops")
    with pytest.raises(FileNotFoundError):
        qops.load(tmp_path / "model.qops")


def test_a_module_with_two_names(x):
    def build():
        return qops.quantize(nn.Sequential(layer := conv(), nn.ReLU(), layer), [x])

    quantized, other = build(), build()
    other.load_state_dict(quantized.state_dict())
    for twin in (other, qops.load(saved(quantized)), through_torch_save(quantized)):
        same(twin(x), quantized(x))

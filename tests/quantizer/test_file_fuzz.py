"""A `.qops` file with random damage is refused by name, or loads. Nothing else may happen."""

import contextlib
import io
import json
import os
import random
import zipfile

import pytest
import torch

import qops
from tests.quantizer.stored import Residual

pytestmark = [pytest.mark.slow, pytest.mark.native, pytest.mark.sanitized]

SEED, ROUNDS = map(int, os.environ.get("QOPS_FILE_FUZZ", "0:40").split(":"))
ODD = (None, True, 0, -1, 3, 2**62, 0.5, 1e300, "", "x", [], [[]], {}, {"tuple": [1]})


def places(value):
    """Each container in the JSON with one of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damaged(data, generator):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    if generator.random() < 0.2:
        name = generator.choice([name for name in entries if entries[name]])
        at = generator.randrange(len(entries[name]))
        rest = generator.choice([b"", generator.randbytes(1) + entries[name][at + 1 :]])
        entries[name] = entries[name][:at] + rest
    else:
        found = list(places(header := json.loads(entries["model.json"])))
        (holder, key), (other, other_key) = generator.sample(found, 2)
        holder[key] = generator.choice([*ODD, *[json.loads(json.dumps(other[other_key]))] * 4])
        entries["model.json"] = json.dumps(header).encode()
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, entry in entries.items():
            archive.writestr(name, entry)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_refused_or_load():
    torch.manual_seed(0)
    x, generator, refused = torch.rand(4, 3, 8, 8), random.Random(SEED), 0
    qops.save(qops.quantize(Residual(), [x], dynamic_shapes=False), file := io.BytesIO())
    for _ in range(ROUNDS):
        try:
            model = qops.load(damaged(file.getvalue(), generator))
        except ValueError:
            refused += 1
        else:
            # Damage can leave another valid model, or one whose graph fails, but not a crash.
            with contextlib.suppress(Exception):
                model(x)
    assert 0 < refused < ROUNDS

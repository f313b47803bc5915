import json

import pytest
import torch

import twin8
from tests.support import SAMPLES, assert_casts_equal_reference
from twin8.backends.devices import device_for
from twin8.backends.emulator.runtime import TARGETS
from twin8.common.errors import SetupError
from twin8.ops import tuning
from twin8.ops.tiles import TileConfig
from twin8.ops.tuning.table import entries_as_text, read_entries

TARGET = TARGETS["gfx942"]
TEXT = (SAMPLES / "tuning-v1.json").read_text()
WITH_GEMMS = (SAMPLES / "tuning-v2.json").read_text()
ENTRIES = (
    tuning.Entry(2, 64, TileConfig(16, 16, 2, 128, 4), "a sample of version 1"),
    tuning.Entry(4, 0, TileConfig(16, 4, 1, 32, 1024), "a sample of version 1"),
)


@pytest.fixture
def read(tmp_path):
    def from_content(content):
        path = tmp_path / "edited.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_entries(path, TARGET)

    return from_content


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT, id="version 1 as saved"),
        pytest.param(entries_as_text(ENTRIES, TARGET), id="as written today"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="BOM and CRLF"),
        pytest.param(TEXT.encode("utf-16"), id="UTF-16"),
        pytest.param(json.dumps(json.loads(TEXT), sort_keys=True, indent="\t"), id="key order"),
        pytest.param(TEXT.replace(": 64,", ": 6.4e1,"), id="floats"),
    ],
)
def test_a_file_loads(read, content):
    assert read(content) == ENTRIES


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"waves": 1,', '"waves": 3,', r"entry 2: waves must be one of \[1, 2, 4, 8, 16\], got 3"),
        ('"waves": 1,', '"waves": "1",', 'entry 2: waves must be a whole number.* got "1"'),
        ('"waves": 1,', '"waves": true,', "entry 2: waves must be a whole number"),
        ('"waves": 1,', '"waves": NaN,', "entry 2: waves must be a whole number"),
        ('"waves": 1,', "", 'entry 2: the key "waves" is missing'),
        ('"waves": 2,', '"wavs": 2,', 'entry 1: unknown key "wavs"'),
        ('"waves": 2,', '"waves": 2, "waves": 4,', 'entry 1: the key "waves" appears twice'),
        ('"waves": 2,', '"waves": 16,', r"entry 1: its 1024x128 tile needs \d+ bytes of shared"),
        ('"panel": 4,', '"panel": 0,', "entry 1: panel must be at least 1"),
        ('"input_bytes": 4', '"input_bytes": 1', "entry 2: input_bytes must be 2 or 4"),
        ('"cast_transpose"', '"gemv"', "entry 1: op must be"),
        ('"version": 1', '"version": 99', "it has version 99"),
        ('"gfx942"', '"sm_90"', "it is for 'sm_90', but the device is gfx942"),
        ("}\n  ]", "},\n  ]", "not valid JSON at line [67]"),
        (TEXT, "[]", "expected an object"),
        (TEXT, "", "not valid JSON at line 1"),
        (TEXT, " " * 2**20 + TEXT, "it is larger than the limit of 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_an_invalid_file_names_its_fault(read, old, new, message):
    with pytest.raises(SetupError, match=f"edited.json: {message}"):
        read(TEXT.replace(old, new))


def test_the_users_file_comes_before_the_shipped_table(emulator, tuning_folder):
    tuning.user_file(TARGET).write_text(TEXT)
    with twin8.emulate("gfx942"):
        for side in (256, 64):
            assert_casts_equal_reference(torch.randn(side, side, dtype=torch.bfloat16))
        kernels = device_for(torch.device("cpu"))._loaded
    assert [dict(k.defines)["STORE_BYTES"] for k in kernels if k.name == "cast_transpose"] == [
        16,
        4,
    ]


def test_an_invalid_file_is_never_ignored(emulator, tuning_folder):
    tuning.user_file(TARGET).write_text("{")
    with twin8.emulate("gfx942"), pytest.raises(SetupError, match="Correct the file or delete it"):
        twin8.cast_transpose(torch.ones(2, 2))


def test_version_2_loads(read):
    entries, source = read(WITH_GEMMS), "a sample of version 2"
    assert entries == (
        ENTRIES[0]._replace(source=source),
        tuning.GemmEntry("precise", 9, 16, 32, 256, "vendor", source),
        tuning.GemmEntry("precise", 9, 16, 32, 256, "portable-128x128-split2-panel3", source),
    )


def test_version_3_loads_and_is_what_is_written(read):
    text = (SAMPLES / "tuning-v3.json").read_text()
    entries = read(text)
    assert entries[-1][:6] == ("int4-groups", 1, 16, 32, 256, "portable-32x128-split2")
    assert entries_as_text(entries, TARGET) == text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"precise"', '["fast"]', "entry 2: mode must be one of"),
        ('"min_m": 9', '"min_m": 17', "entry 2: min_m is 17, which is more than max_m"),
        ('"n": 32, ', "", 'entry 2: the key "n" is missing'),
        ('"vendor"', "1", "entry 2: kernel must be a name"),
        ('"vendor"', '"hopper"', 'entry 2: kernel "hopper" cannot run: it needs sm_90'),
        ("128x128", "96x96", "entry 3: kernel .* does not exist; portable has 128x128, "),
    ],
)
def test_an_invalid_gemm_names_its_fault(read, old, new, message):
    with pytest.raises(SetupError, match=message):
        read(WITH_GEMMS.replace(old, new))

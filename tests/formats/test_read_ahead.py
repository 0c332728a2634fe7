"""Reading a file ahead, in the parser's child, changes nothing but the time."""

import os
import threading
from pathlib import Path

import pytest

import spmdsim
from spmdsim.formats import reader
from spmdsim.formats.read_ahead import read_ahead, reading_of

PROGRAMS = Path(__file__).parents[1] / "data/samples/programs"
MLIR, HLO = PROGRAMS / "fsdp_embedding.mlir", PROGRAMS / "int4_gather.hlo"


@pytest.mark.parametrize("path", [MLIR, HLO])
def test_what_the_child_did_is_not_done_again(monkeypatch, path):
    expected = str(spmdsim.load(path))
    for step in ("decode", "excerpts", "parse_text"):
        monkeypatch.delattr(reader, step)
    read_ahead(path)
    assert reader.is_program(path.read_bytes())
    assert str(spmdsim.load(path)) == expected
    assert reading_of(path.read_bytes()) is None


def test_a_file_that_has_changed_since_is_read_again(tmp_path):
    (path := tmp_path / "module").write_bytes(MLIR.read_bytes())
    read_ahead(path)
    assert reading_of(MLIR.read_bytes(), keep=True)
    path.write_bytes(HLO.read_bytes())
    assert spmdsim.load(path).module.name == spmdsim.load(HLO).module.name == "m"


def test_a_pipe_is_left_for_the_command(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[MLIR.read_bytes()], daemon=True).start()
    read_ahead(pipe)
    assert reading_of(MLIR.read_bytes()) is None
    assert pipe.read_bytes() == MLIR.read_bytes()


@pytest.mark.parametrize(
    ("edit", "limits"),
    [
        (lambda text: text.replace(b"stablehlo.", b"stablehlo.no_"), spmdsim.Limits()),
        (lambda text: text[: len(text) // 2], spmdsim.Limits()),
        (lambda text: text + b"\x01\n", spmdsim.Limits()),
        (lambda text: text, spmdsim.Limits(nesting=1)),
    ],
    ids=["refused", "cut short", "not text", "over a limit"],
)
def test_errors_are_the_same(tmp_path, edit, limits):
    (path := tmp_path / "module.mlir").write_bytes(edit(MLIR.read_bytes()))
    with pytest.raises(spmdsim.SpmdsimError) as ordinary:
        spmdsim.load(path, limits=limits)
    read_ahead(path)
    with pytest.raises(spmdsim.SpmdsimError) as ahead:
        spmdsim.load(path, limits=limits)
    assert str(ahead.value) == str(ordinary.value)

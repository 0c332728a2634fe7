import json
import re

import pytest

from spmdsim.report import sharding as report
from spmdsim.report.terminal import make_console


def cells(text):
    return [[cell.strip() for cell in line.split("│")[1:-1]] for line in text.splitlines() if "│" in line]


def test_shows_every_spelling_and_the_tiles(cli):
    status, out, _ = cli("sharding", "P('model', 'data')", "--mesh", "data=2,model=4", "--shape", "10,4")
    assert status == 0
    assert "V1      {devices=[4,2]0,4,1,5,2,6,3,7}" in out
    assert "V2      {devices=[4,2]<=[2,4]T(1,0)}" in out
    assert cells(out) == [
        ["dim 0", "dim 1: 0:2", "2:4"],
        ["0:3", "0", "4"],
        ["3:6", "1", "5"],
        ["6:9", "2", "6"],
        ["9:10", "3", "7"],
    ]


def test_draws_any_rank(cli):
    out = cli("sharding", "{devices=[2,1,2,2,1,2]<=[16] last_tile_dim_replicate}").out
    assert cells(out)[0] == ["dims 0,2", "dim 3: 0", "1"]
    assert cells(out)[3] == ["1,0", "8,9", "10,11"]
    assert cells(cli("sharding", "{mesh['a'=2,'b'=2], [], unreduced={'a'}}").out) == [["0,1 + 2,3"]]


def test_says_when_a_list_is_no_iota(cli):
    out = cli("sharding", "{devices=[4]0,3,1,2}").out
    assert "not a transposed iota" in out
    assert cells(out)[1] == ["0", "3", "1", "2"]


def test_a_spec_borrows_the_other_shardings_mesh(cli):
    assert "are equal" in cli("sharding", "P('a')", "{mesh['a'=2,'b'=4], [{'a'}, {}]}").out


def test_says_where_two_differ(cli):
    out = cli("sharding", "{devices=[2,2]<=[4]}", "{devices=[2,2]0,2,1,3}").out
    assert "differ on 2 devices" in out
    assert re.search(r"1 +tile \(0, 1\) of 2 x 2 +tile \(1, 0\) of 2 x 2", out)


@pytest.mark.parametrize(
    ("first", "second", "reasons", "devices"),
    [
        ("{devices=[4]<=[4]}", "{devices=[4,1]0,1,2,3}", [], []),
        ("{devices=[2]<=[2]}", "{replicated}", ["tiles along dim 0: 2 against 1"], [0, 1]),
        (
            "{maximal device=1}",
            "{maximal device=3}",
            ["kind: on device 1 alone against on device 3 alone"],
            [1, 3],
        ),
        ("{manual}", "{replicated}", ["kind: {manual} against {replicated}"], []),
        ("{{manual}}", "{manual}", ["only the first is a tuple"], []),
        (
            "{{manual}, {devices=[2]0,1}}",
            "{{manual}, {devices=[2]1,0}}",
            ["element 1, the same tiles lie on other devices"],
            [0, 1],
        ),
    ],
)
def test_comparison_as_json(cli, first, second, reasons, devices):
    (found,) = json.loads(cli("sharding", first, second, "--json").out)["comparisons"]
    assert found == {"equal": not reasons, "reasons": reasons, "devices": devices}
    assert cli("sharding", first, second).status == 0


def test_json_has_spellings_reasons_and_holders(cli):
    (found,) = json.loads(cli("sharding", "{devices=[2,2]0,3,1,2 last_tile_dim_replicate}", "--json").out)[
        "shardings"
    ]
    assert found["spellings"]["v2"] is None
    assert list(found["unspellable"]) == ["v2"]
    assert (found["tiles"], found["holders"]) == ([2], [[[[0, 3]]], [[[1, 2]]]])


@pytest.mark.parametrize(
    "text",
    [
        "{devices=[64,64]<=[64,64]T(1,0)}",
        "{devices=[4,16,8,8]<=[64,64]T(1,0) last_tile_dim_replicate}",
        "{devices=[2,8,16,16]<=[4096] last_tile_dims={manual, unreduced, replicated}}",
        "{devices=[2,2,2,2,2,2,2,2,2,2,2,2]<=[4096]}",
    ],
)
def test_4096_devices_fit_80_columns(cli, monkeypatch, text):
    monkeypatch.setattr(report, "make_console", lambda: make_console(width=80))
    lines = cli("sharding", text).out.splitlines()
    drawn = [line for line in lines if "│" in line]
    assert len(lines) < 32
    assert max(map(len, drawn)) <= 80
    assert len(drawn) <= 10  # no cell had to fold
    assert any("4095" in line for line in drawn)


def test_to_prints_one_spelling_in_full(cli):
    ids = ",".join(map(str, range(64)))
    assert cli("sharding", "{devices=[64]<=[64]}", "--to", "v1").out == f"{{devices=[64]{ids}}}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["P('data')"], "--mesh data=2,model=4"),
        (["{replicated}", "{devices=[2]0,0}"], "sharding 2: the device list repeats device 0"),
        (["{devices=[2,2]<=[4]}", "--shape", "8"], "has 2 dims, but the tensor has 1"),
        (["{replicated}", "--shape", "a"], "cannot read the shape"),
        (["{replicated}", "--to", "v4"], "no notation 'v4'"),
    ],
)
def test_bad_input(cli, arguments, message):
    status, out, err = cli("sharding", *arguments)
    assert (status, out) == (2, "")
    assert message in err

import os
import subprocess
import sys
import time

import pytest

from spmdsim.support.child import Child, ChildFailure, call_in_child


def test_a_child_is_kept_and_has_its_own_environment():
    child = Child({"SPMDSIM_TEST": "yes"})
    assert child.call(os.getenv, "SPMDSIM_TEST") == "yes"
    assert call_in_child(os.getenv, "SPMDSIM_TEST") is None
    first = child.call(os.getpid)
    assert child.call(os.getpid) == first != os.getpid()
    child.stop()
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)


def test_what_the_child_prints_does_not_spoil_its_answer():
    assert call_in_child(os.write, 1, b"noise") == 5


def test_a_crash_holds_the_output_of_its_own_call_and_the_next_call_works():
    call_in_child(os.write, 2, b"earlier\n")
    with pytest.raises(ChildFailure, match=r"crashed \(exit status 1\)") as caught:
        call_in_child(divmod, 1, 0)
    assert caught.value.last_line.startswith("ZeroDivisionError")
    assert "earlier" not in caught.value.output
    assert call_in_child(abs, -3) == 3


def test_a_hang_ends_at_the_time_limit():
    with pytest.raises(ChildFailure, match=r"gave no answer in 0\.2 s") as caught:
        call_in_child(time.sleep, 1000, seconds=0.2)
    assert caught.value.timed_out


def test_a_call_that_was_begun_is_finished_once():
    child = Child()
    child.begin(abs, -3)
    assert child.finish() == 3
    assert child.finish() is None
    child.begin(os.abort)
    with pytest.raises(ChildFailure, match="crashed"):
        child.finish()
    child.stop()


def test_another_call_neither_waits_for_one_that_was_begun_nor_gets_its_answer():
    child = Child()
    child.begin(time.sleep, 1000)
    assert child.call(abs, -3) == 3
    assert child.finish() is None
    child.stop()


def test_a_script_with_no_main_guard_runs_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from spmdsim.support.child import call_in_child\n"
        f"open({str(tmp_path / 'runs')!r}, 'a').write('x')\n"
        "print(call_in_child(abs, -3))\n"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout == "3\n"
    assert (tmp_path / "runs").read_text() == "x"

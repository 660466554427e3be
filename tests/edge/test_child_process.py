from edge.child_process import ChildResult, call_in_child


def test_child_returns_value_and_output():
    assert call_in_child("builtins:eval", "print('hello') or 6 * 7", timeout_s=60) == ChildResult(42, output="hello")


def test_sigkill_is_reported_as_out_of_memory():
    assert "memory" in call_in_child("signal:raise_signal", 9, timeout_s=60).error


def test_timeout_is_reported():
    assert call_in_child("time:sleep", 60, timeout_s=0.1).error == "hung for 0.1 s"

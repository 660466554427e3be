"""Ctrl-C at seeded random moments of each long-running call.

Each case runs in a forked process, so that a deadlock or corrupted global state cannot affect other tests.
"""

import _thread
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from itertools import count, repeat
from types import SimpleNamespace

import numpy as np
import pytest

import tvta
from benchmarks.clips import build_spoken_stream
from edge import listen
from edge.child_process import call_in_child
from edge.cpu.kernels import thread_pool
from edge.threads import map_in_parallel
from tests.tvta.videos import write_video
from tvta.data.dataset import Clip
from tvta.jit.compiler import run_kernel
from tvta.survey import check_data
from tvta.util.interrupts import defer_interrupts

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

EXIT_TIMEOUT_S = 10  # from the interrupt to the end of the call
PROCESS_TIMEOUT_S = 240
TRAINING = ["train.epochs=2"]

# Each case: the number of interrupts, and a function of the `inputs` fixture and a working directory.
CASES = {
    "predict": (60, lambda inputs, _: inputs.recognizer.predict(inputs.events)),
    "predict_many": (150, lambda inputs, _: inputs.recognizer.predict_many([inputs.events] * 12)),
    "Recognizer": (10, lambda inputs, _: tvta.Recognizer(inputs.bundle, "cpu").predict(inputs.events)),
    "listen": (20, lambda inputs, _: list(listen(tvta.Listener(inputs.recognizer), inputs.stream))),
    "read_events": (20, lambda inputs, _: tvta.read_events(inputs.table)),
    "simulate_events": (10, lambda inputs, _: tvta.simulate_events(inputs.video)),
    "check_data": (6, lambda inputs, _: check_data(inputs.data)),
    "import_data": (6, lambda inputs, directory: tvta.import_data(inputs.data, directory / "output")),
    "evaluate": (6, lambda inputs, directory: tvta.evaluate(inputs.bundle, inputs.data, save=directory / "out.npz")),
    "compare": (4, lambda inputs, _: tvta.compare(inputs.run, [inputs.bundle], inputs.data)),
    "build": (4, lambda _, directory: tvta.build(directory / "bundle")),
    "train": (3, lambda inputs, directory: tvta.train(inputs.data, directory / "output", "tiny", settings=TRAINING)),
    "calibrate": (2, lambda inputs, directory: tvta.calibrate(directory / "run", inputs.data, clips=4)),
    "export": (2, lambda inputs, directory: tvta.export(inputs.run, directory / "output", "fp32", engine=False)),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, run, int8_bundle, data, clip_path):
    for module in ("torch._dynamo", "onnxscript.function_libs.torch_lib.ops"):  # slow, so import before forking
        import_module(module)
    directory, events = tmp_path_factory.mktemp("inputs"), np.load(clip_path)
    for word_directory in data.glob("*/*/"):
        shutil.copytree(word_directory, copy := directory / "data" / word_directory.relative_to(data))
        for path in sorted(copy.iterdir())[2:]:
            path.unlink()
    np.save(directory / "stream.npy", build_spoken_stream([Clip(clip_path, "open")] * 2, 0.1, 0)[0])
    np.savetxt(directory / "events.csv", events, "%d", ",", header=",".join(events.dtype.names), comments="")
    write_video(directory / "video.mp4", np.random.default_rng(0).integers(0, 256, (10, 64, 64), np.uint8))
    return SimpleNamespace(
        run=run.directory,
        bundle=int8_bundle,
        recognizer=tvta.Recognizer(int8_bundle, "cpu", threads=2),
        events=events,
        data=directory / "data",
        stream=directory / "stream.npy",
        table=directory / "events.csv",
        video=directory / "video.mp4",
    )


def run_in_forked_process(function):
    def run_with_default_handler():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
        function()

    gc.collect()  # freeing another test's ONNX Runtime session in the child would wait for threads that it lacks
    process = multiprocessing.get_context("fork").Process(target=run_with_default_handler)
    process.start()
    process.join(PROCESS_TIMEOUT_S)
    exit_code = process.exitcode
    process.kill()
    assert exit_code == 0, "the process hung, or printed a traceback on stderr"


def call_with_interrupt(function, delay_s):
    """Send SIGINT `delay_s` into `function`. Return whether it raised KeyboardInterrupt, and its duration."""
    undelivered = []  # Python discards an exception that is raised inside a finalizer
    sys.unraisablehook = lambda details: undelivered.append(details.exc_type)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    start_s = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, delay_s)
        function()
        remaining_s, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        time.sleep(0.001)  # receives a signal that was sent just before the timer stopped
    except KeyboardInterrupt:
        assert time.monotonic() - start_s < delay_s + EXIT_TIMEOUT_S
        return True, time.monotonic() - start_s
    duration_s = time.monotonic() - start_s
    assert remaining_s or duration_s < delay_s + 0.002 or KeyboardInterrupt in undelivered, "the interrupt was ignored"
    return False, duration_s


def interrupt_repeatedly(create_call, interrupt_count, seed):
    """Yield after each of `interrupt_count` interrupted calls of a function from `create_call`, and check for leaks."""
    rng, duration_s = random.Random(seed), call_with_interrupt(create_call(), PROCESS_TIMEOUT_S)[1]
    locks = [item for item in gc.get_objects() if type(item) in (_thread.LockType, _thread.RLock) and not item.locked()]
    while interrupt_count:
        is_interrupted, elapsed_s = call_with_interrupt(create_call(), rng.uniform(1e-6, duration_s))
        if not is_interrupted:
            duration_s = elapsed_s  # the first call was slower, because it filled caches
            continue
        interrupt_count -= 1
        assert not [lock for lock in locks if lock.locked()]
        assert thread_pool._MAILBOXES[0, thread_pool.STATE] == thread_pool.IDLE
        assert [thread for thread in threading.enumerate() if thread.name != "tvta-helper"] == [threading.main_thread()]
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        yield


def list_paths(directory):
    return {path.relative_to(directory) for path in directory.rglob("*")}


@pytest.mark.parametrize("name", CASES)
def test_interrupted_call_releases_resources_and_can_be_repeated(name, inputs, tmp_path):
    interrupt_count, function = CASES[name]
    template, directories = tmp_path / "template", []
    template.mkdir()
    if name == "build":
        shutil.copytree(inputs.bundle, template / "bundle", ignore=shutil.ignore_patterns("engines"))
    if name == "calibrate":
        shutil.copytree(inputs.run, template / "run", ignore=shutil.ignore_patterns("calibration.json"))

    def create_call():
        directories.append(shutil.copytree(template, tmp_path / str(len(directories))))
        return lambda: function(inputs, directories[-1])

    def run_case():
        for _ in interrupt_repeatedly(create_call, interrupt_count, seed=name):
            paths = list_paths(directories[-1])
            assert not [path for path in paths if path.name.startswith(".")], "a staging directory remains"
            if name != "train":  # which keeps its checkpoint, in order to resume
                files = {path for path in paths if path.name != "engines"}
                assert paths == list_paths(directories[0]) or files == list_paths(template)
        if name == "import_data" and paths:  # the import had finished, and a second one never overwrites it
            create_call()
        function(inputs, directories[-1])
        expected_logits = tvta.Recognizer(inputs.bundle, "cpu", threads=1).predict(inputs.events).logits
        np.testing.assert_array_equal(inputs.recognizer.predict(inputs.events).logits, expected_logits)

    run_in_forked_process(run_case)


def add_constant(a, amount):
    a.x.store(0, a.x.load() + amount)


def test_interrupted_compilation_leaves_compiler_and_cache_usable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    amounts = count()

    def compile_new_kernel():
        run_kernel(add_constant, amount := next(amounts), x=(x := np.array([10])))
        assert x[0] == 10 + amount

    def run_case():
        for _ in interrupt_repeatedly(lambda: compile_new_kernel, 50, seed=0):
            assert not list(tmp_path.rglob(".*"))
            compile_new_kernel()

    run_in_forked_process(run_case)


def test_interrupted_parallel_map_cancels_queued_items():
    release, started = threading.Event(), []

    def wait_for_release(item):
        started.append(item)
        release.wait()

    def generate_items():
        yield from range(7)
        threading.Timer(0.5, release.set).start()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        map_in_parallel(wait_for_release, generate_items(), 2)
    assert set(started) <= {0, 1}


def test_interrupt_ends_predict_many_on_endless_input(inputs):
    def run_case():
        assert call_with_interrupt(lambda: inputs.recognizer.predict_many(repeat(inputs.events)), 0.1)[0]

    run_in_forked_process(run_case)


@pytest.mark.parametrize("delay_s", [0.001, 0.2])
def test_interrupt_kills_child_process(delay_s):
    def run_case():
        assert call_with_interrupt(lambda: call_in_child("time:sleep", 60, timeout_s=60), delay_s)[0]
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)

    run_in_forked_process(run_case)


def test_deferred_interrupt_is_raised_after_outermost_block():
    def run_case():
        steps = []
        with suppress(KeyboardInterrupt):
            with defer_interrupts():
                with defer_interrupts():
                    signal.raise_signal(signal.SIGINT)
                    steps.append("inner")
                steps.append("outer")
            steps.append("after")
        assert steps == ["inner", "outer"]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    run_in_forked_process(run_case)

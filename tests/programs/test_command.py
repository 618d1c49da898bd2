"""The `verbena` command."""

import os
import signal

import pytest

from hosts import Host, Process, need_root


def verbena(*arguments, **variables):
    with Process([Host.verbena, *arguments], env={**os.environ, **variables}) as process:
        return process.finish()


@pytest.fixture(params=[[], ["--expect-traffic"]], ids=["plain", "supervised"])
def either(request, host):
    return host.with_options(*request.param)


def test_the_exit_status_and_signal_are_the_programs_own(either):
    assert either.run("sh", "-c", "exit 7").status == 7
    assert either.run("sh", "-c", "kill -SEGV $$").status == -signal.SIGSEGV
    assert either.run("no-such-program").status == 127


# With a handler, a signal that came just before the wait would not end it.
AWAIT_SIGNAL = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
sys.exit(signal.sigwait([signal.SIGTERM]))
"""


def test_a_signal_reaches_the_program(either):
    with either.start("/usr/bin/python3", "-Sc", AWAIT_SIGNAL) as process:
        process.popen.stdout.readline()
        process.popen.terminate()
        assert process.popen.wait(20) == signal.SIGTERM


def test_a_crash_fails_the_run_as_the_first_process_of_a_container_too(either):
    need_root()
    either.prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert either.run("sh", "-c", "(true &); kill -SEGV $$").status == 128 + signal.SIGSEGV


def test_the_programs_arguments_are_its_own(host):
    words = ["--wire", "--", "[a,b]", "", "-h"]
    assert host.run("printf", "%s\n", *words).out.splitlines() == words
    assert verbena("run", "printf", "%s", "--quiet").out == "--quiet"


def test_expect_traffic_fails_a_run_that_moved_nothing(host):
    expecting = host.with_options("--expect-traffic")
    skipped, idle = expecting.run("true"), expecting.run("ibv_devinfo")
    assert (skipped.status, idle.status) == (1, 1)
    assert "no process opened a device" in skipped.err
    assert "no work request completed" in idle.err


@pytest.mark.parametrize("link", [[], ["--wire"], ["--link", "IB"]])
def test_the_demo_runs_and_its_traffic_counts_for_the_run_around_it(link):
    outcome = verbena("run", "--fabric", "wire", "--expect-traffic", "--", Host.verbena, "demo", *link).check()
    assert "latency" in outcome.out and "bandwidth" in outcome.out
    assert outcome.counters["bytes_received"] > 500_000_000


def test_options_and_variables_mean_the_same_and_options_win(host):
    def devices(*options, **variables):
        listing = verbena("run", "--fabric", host.fabric, *options, "--", "ibv_devices", **variables).check().out
        return [line.split()[0] for line in listing.splitlines()[2:]]

    assert devices() == ["verbena0"]
    assert devices("--device", "a", "--device", "b") == devices(VERBENA_DEVICE="a, b") == ["a", "b"]
    assert devices("--device", "c", VERBENA_DEVICE="a") == ["c"]


def test_env_sets_a_shell_up_and_keeps_text_as_text(host):
    hostile = "a='$(echo ran)\"`"
    script = 'eval "$("$0" env --device mine --fabric "$1")"; ibv_devices; echo "$ASAN_OPTIONS"'
    out = host.plain("env", f"ASAN_OPTIONS={hostile}", "sh", "-c", script, Host.verbena, host.fabric)
    assert "mine" in out
    assert out.splitlines()[-1] == f"{hostile}:verify_asan_link_order=0"


@pytest.mark.parametrize("options, words", [
    (["--netdev", "nothing9"], "no such interface; choose from lo"),
    (["--device", "a b"], "a name has"),
    (["--link", "token-ring"], "choose roce"),
    (["--wier"], "--wier"),
    (["--fault", "drop=1%,opcode=akc"], '"opcode=akc": choose send, write'),
    (["--fault", "drop,device=mlx5_0"], "there is no device mlx5_0; choose verbena0"),
    (["--fault", "drop", "--link", "iwarp"], "spoil them with nft or tc"),
    (["--like", "connectx9"], "choose verbena, connectx3, connectx6, e810 or rxe"),
    (["--capture", "/no/such/folder/file"], "cannot write the capture"),
])
def test_a_mistake_is_refused_before_the_program_starts(options, words):
    outcome = verbena("run", *options, "--", "echo", "started")
    assert (outcome.status, outcome.out) == (125, "")
    assert words in outcome.err


REFUSED_OFTEN = """
import ctypes
for _ in range(1000):
    ctypes.CDLL("libibverbs.so.1").ibv_alloc_pd(None)
"""


def test_explanations_are_limited_in_rate_and_quiet_stops_them(host):
    lines = host.run("/usr/bin/python3", "-c", REFUSED_OFTEN).check().explanations
    assert 10 < len(lines) < 500
    assert lines[0] == ("verbena: ibv_alloc_pd failed with EINVAL: the device context is NULL; "
                        "check the call that made it")
    assert host.with_options("--quiet").run("/usr/bin/python3", "-c", REFUSED_OFTEN).err == ""

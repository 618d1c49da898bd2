"""The data path waits for nothing outside it, and keeps nothing of peers that have gone."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from hosts import wait_until
from scripted import RETRY_EXCEEDED, Qp, connect, converse, scripted

# The top byte of a QP number is its process's slot, and no fabric here has so many processes.
NO_SUCH_QP = 200 << 16 | 5


@pytest.fixture(params=["local", "wire"])
def private(request, isolated):
    """A fabric and a daemon that no other test uses, on each link."""
    return isolated.with_options(*(["--wire"] if request.param == "wire" else []))


@pytest.fixture
def programs(private, build):
    with scripted(private, build) as first, scripted(private, build) as second:
        yield first, second


@contextlib.contextmanager
def daemon_stopped(host):
    (daemon,) = host.daemons()
    os.kill(daemon, signal.SIGSTOP)
    try:
        wait_until(lambda: "T (stopped)" in Path(f"/proc/{daemon}/status").read_text(), "the daemon has stopped")
        yield
    finally:
        os.kill(daemon, signal.SIGCONT)


def test_without_the_daemon_a_connection_carries_its_first_message(private, programs):
    ends = connect(*programs)
    with daemon_stopped(private):
        converse(*ends)


@pytest.mark.parametrize("kind", ["rc", "ud"])
def test_without_the_daemon_traffic_goes_on_while_a_thread_waits_for_it(private, programs, kind):
    ends = connect(*programs, kind)
    converse(*ends)
    member = Qp(programs[0], "ud")
    with daemon_stopped(private):
        member.do("start_attaching")
        time.sleep(0.1)  # Until that thread is waiting.
        converse(*ends)
    assert member.ask("finish_attaching") == "Success"


@pytest.mark.parametrize("kind, status", [("impatient_rc", RETRY_EXCEEDED), ("ud", "success")], ids=["rc", "ud"])
def test_without_the_daemon_traffic_goes_on_while_a_qp_sends_to_no_process(private, programs, kind, status):
    ends = connect(*programs)
    converse(*ends)
    stray = Qp(programs[0], kind)
    stray.do("connect", NO_SUCH_QP)
    with daemon_stopped(private):
        stray.do("post_send")
        for _ in range(6):  # For longer than its retries last.
            converse(*ends, rounds=1)
            time.sleep(0.1)
    assert stray.ask("complete") == status


def test_without_the_daemon_traffic_goes_on_while_it_is_captured(private, build, tmp_path):
    host = private.with_options("--capture", tmp_path / "traffic.pcapng")
    with scripted(host, build) as first, scripted(host, build) as second:
        ends = connect(first, second)
        converse(*ends)
        with daemon_stopped(host):
            converse(*ends, rounds=150)  # More than can wait for the daemon to write it.


def fill_standard_error(program):
    # Opening the pipe anew leaves the program's own descriptor blocking.
    pipe = os.open(f"/proc/{program.pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)
    for size in (4096, 1):
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(pipe, b"\n" * size)
    os.close(pipe)


def test_with_standard_error_full_traffic_goes_on_and_explanations_come_later(programs):
    ends = connect(*programs)
    failing, silent = connect(*programs, "impatient_rc")
    silent.do("move_to_err")
    fill_standard_error(programs[0])

    assert failing.send() == RETRY_EXCEEDED
    converse(*ends)
    assert failing.ask("resize_cq", 1 << 30) == "Invalid argument"
    converse(*ends)
    programs[0].explanation("RETRY_EXC_ERR", "ibv_resize_cq failed with EINVAL")


def holdings(program):
    """How many descriptors it has, and how many mappings of Verbena's shared memory."""
    mappings = Path(f"/proc/{program.pid}/maps").read_text().count("memfd:verbena")
    return len(os.listdir(f"/proc/{program.pid}/fd")), mappings


def serve_rc_client(server, client):
    ours, theirs = connect(server, client)
    converse(theirs, ours, rounds=1)
    client.process.finish().check()
    ours.do("destroy")


def serve_ud_client(server_qp, client):
    theirs = Qp(client, "ud")
    theirs.do("connect", server_qp.number)
    server_qp.do("address", theirs.number)
    converse(theirs, server_qp, rounds=1)
    client.process.finish().check()


@pytest.mark.parametrize("kind", ["rc", "ud"])
def test_a_server_keeps_nothing_of_clients_that_have_gone(private, build, kind):
    with scripted(private, build) as server:
        datagrams = Qp(server, "ud")
        datagrams.do("connect", datagrams.number)

        def serve_client():
            with scripted(private, build) as client:
                serve_rc_client(server, client) if kind == "rc" else serve_ud_client(datagrams, client)

        serve_client()
        descriptors, mappings = holdings(server)
        assert mappings > 0
        for _ in range(39):
            serve_client()
        wait_until(lambda: holdings(server)[0] <= descriptors, f"it is back to {descriptors} descriptors")
        wait_until(lambda: holdings(server)[1] <= mappings, f"it is back to {mappings} mappings")


@pytest.mark.parametrize("kind", ["rc", "ud"])
def test_steady_local_traffic_allocates_nothing_and_reads_no_clock(host, build, kind):
    lines = host.run(build / "bin/steady_traffic", kind).check().out.splitlines()
    counts = {name: int(value) for name, value in map(str.split, lines)}
    assert max(counts["allocations"], counts["clock_readings"]) <= counts["messages"] // 1000, counts

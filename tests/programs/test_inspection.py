"""status, top, qp, doctor, the counters in sysfs, and --like."""

import contextlib
import json
import os
import re
import signal

import pytest

from hosts import hold_device, new_port, run_cm_pair, run_tcp_pair, wait_until

PORT = "/sys/class/infiniband/verbena0/ports/1"


def status(host):
    return json.loads(host.ask("status", "--json").check().out)


@contextlib.contextmanager
def streaming(host):
    port = new_port()
    program = ["ib_write_bw", "-F", "-p", port, "--run_infinitely"]
    with host.start(*program) as server:
        wait_until(lambda: host.listens_on(port), "the server listens")
        with host.start(*program, host.address) as client:
            wait_until(lambda: any(qp["counters"]["sends_completed"] for each in status(host)["processes"]
                                   for qp in each["qps"]), "it streams")
            yield server.popen.pid, client.popen.pid


def test_an_empty_fabric_is_shown_and_no_daemon_is_started(host):
    assert status(host)["processes"] == [] and "no process" in host.ask("status").check().out
    assert not host.daemons()


def test_status_qp_and_top_show_both_ends_of_a_stream(host):
    with streaming(host) as pids:
        server, client = sorted(status(host)["processes"], key=lambda process: pids.index(process["pid"]))
        (near,), (far,) = client["qps"], server["qps"]
        assert (near["dest_qpn"], far["dest_qpn"]) == (far["qpn"], near["qpn"])
        assert (client["command"], near["type"], near["state"], near["path_mtu"]) == ("ib_write_bw", "RC", "RTS", 4096)
        assert near["send_queue"]["head"] == near["counters"]["sends_completed"]
        assert f"{near['qpn']:#x}" in host.ask("status").check().out

        for written in (f"{near['qpn']:#X}", str(near["qpn"])):
            assert re.search(r"retry_cnt=7.*\n.*expected_psn=0x", host.ask("qp", written).check().out)
        assert "verbena status lists them" in host.ask("qp", "5").err
        rates = re.search(rf"QP {near['qpn']:#x} +([\d.]+)", host.ask("top", "--count", "1", "--interval", "0.2").out)
        assert float(rates[1]) > 0


def test_a_stopped_process_is_listed_with_its_counters(host):
    with streaming(host) as (server, _):
        os.kill(server, signal.SIGSTOP)
        (stopped,) = [process for process in status(host)["processes"] if not process["responding"]]
    assert stopped["pid"] == server and stopped["devices"][0]["counters"]["bytes_received"] > 0


def test_counters_appear_in_sysfs_under_their_usual_names(host):
    with hold_device(host):
        outcomes = run_tcp_pair((host, host), "ibv_rc_pingpong -g 0 -n 100 -s 400")
        names = ("counters/port_xmit_data", "counters/port_rcv_packets", "hw_counters/sends_completed")
        read = host.run("cat", *(f"{PORT}/{name}" for name in names)).check().out.split()
    total = outcomes[0].counters + outcomes[1].counters
    assert [int(value) for value in read] == [total["bytes_sent"] // 4, total["packets_received"], 200]


def test_doctor_finds_what_is_wrong_and_says_how_to_mend_it(isolated):
    assert "FAILED" not in isolated.ask("doctor").check().out
    with hold_device(isolated.with_options("--wire")):
        assert re.search("note +UDP port 4791 .*belongs to another", isolated.ask("doctor").check().out)
    failed = isolated.ask("doctor", "--netdev", "nothing9")
    assert failed.status == 1 and re.search("FAILED +devices .*choose from lo", failed.out)


@pytest.mark.parametrize("card, depth, gids", [
    ("connectx3", 16351, ["fe80 v1", "ffff v1"]),
    ("connectx6", 32768, ["fe80 v1", "fe80 v2", "ffff v1", "ffff v2"]),
    ("e810", 4063, ["fe80 v2", "ffff v2"]),
    ("rxe", 32768, ["fe80 v2", "ffff v2"]),
])
def test_a_cards_limits_and_gids_are_shown_and_what_fits_runs(either_link, card, depth, gids):
    host = either_link.with_options("--like", card.upper())
    described = host.run("ibv_devinfo", "-v").check().out
    assert re.search(rf"max_qp_wr:\s+{depth}\n", described)
    assert [" ".join(entry) for entry in re.findall(r"GID\[.*(fe80|ffff).*RoCE (v\d)", described)][:len(gids)] == gids
    for index in [len(gids) - 1] if host.is_on_wire else [0, len(gids) - 1]:
        run_tcp_pair((host, host), f"ibv_rc_pingpong -n 10 -g {index}")
    run_cm_pair((host, host), "rping -s -V -C 3 -p {port}", "rping -c -V -C 3 -a {address} -p {port}")


@pytest.mark.parametrize("card, program, words", [
    ("e810", "ibv_srq_pingpong", "e810 has no SRQs"),
    ("e810", "ibv_uc_pingpong", "e810 has no UC QPs"),
    ("e810", "ibv_rc_pingpong -r 5000", "max_recv_wr is 5000; use 0 to 4063"),
    ("connectx3", "ibv_rc_pingpong -N", "connectx3 has no ibv_wr_* calls"),
    ("rxe", "ibv_rc_pingpong -r 32767", "cqe is 32768; use 1 to 32767"),
    ("rxe", "ibv_xsrq_pingpong", "rxe has no XRC"),
])
def test_what_would_fail_on_a_card_fails_like_it(host, card, program, words):
    outcome = host.with_options("--like", card).run(*program.split(), "-p", new_port())
    assert outcome.status != 0 and words in outcome.explanations[0]

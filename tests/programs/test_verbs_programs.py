"""The programs of rdma-core and perftest, unmodified."""

import pytest

from hosts import Host, linked_namespaces, run_tcp_pair

OPERATIONS = ("send", "write", "read", "atomic")

RC = [
    *(f"ibv_rc_pingpong -n 200 {flags}" for flags in ("-g 0", "-g 1", "-g 0 -e", "-g 0 -s 70000")),
    *(f"ib_{operation}_{kind} -F -n 200" for operation in OPERATIONS for kind in ("lat", "bw")),
]

# perftest spends a fifth of a second on its clock for each size, so -a is left to the full run.
RC_VARIANTS = [
    *(f"ib_{operation}_bw -F -n 200 {flags}" for operation in OPERATIONS for flags in ("-b", "-q 8")),
    *(pytest.param(f"ib_{operation}_{kind} -F -n 8 -a", marks=pytest.mark.full)
      for operation in OPERATIONS[:3] for kind in ("lat", "bw")),
]

FEATURES = [
    *(f"ibv_{service}_pingpong -n 200 -g 0" for service in ("uc", "ud", "srq", "xsrq")),
    *(f"ibv_rc_pingpong -n 200 -g 0 {flag}" for flag in ("-N", "-t", "-o", "-j")),
    *(f"ib_send_lat -F -n 200 {flags}" for flags in ("-c UC", "-c UD", "-c XRC", "--use-srq")),
    "ib_write_lat -F -n 200 -c UC",
    "ib_send_bw -F -n 200 --use-srq",
    *(f"ib_{operation}_bw -F -n 200 -c XRC" for operation in OPERATIONS),
]


def run_cleanly(ends, command_line):
    for outcome in run_tcp_pair(ends, command_line):
        assert outcome.explanations == []


@pytest.mark.parametrize("command_line", RC + RC_VARIANTS + FEATURES)
def test_runs(ends, command_line):
    run_cleanly(ends, command_line)


@pytest.mark.parametrize("command_line", [
    "ibv_rc_pingpong -g 0",
    *(pytest.param(getattr(each, "values", [each])[0], marks=pytest.mark.full) for each in RC + RC_VARIANTS),
])
def test_runs_as_nobody(ends, command_line):
    run_cleanly([end.as_nobody() for end in ends], command_line)


@pytest.mark.parametrize("command_line", ["ib_send_bw -F -c UC", "ib_write_bw -F -c UC", "ib_send_bw -F -c UD"])
def test_unreliable_streams_lose_nothing_on_the_local_link(host, command_line):
    run_cleanly((host, host), command_line)


def test_devinfo_describes_an_active_roce_port(ends):
    for end in (ends[0], ends[0].as_nobody()):
        outcome = end.run("ibv_devinfo", "-v").check()
        assert "PORT_ACTIVE" in outcome.out
        assert f"GID[  1]:\t\t::ffff:{end.address}, RoCE v2" in outcome.out
        assert outcome.err == ""


def test_a_program_that_passes_no_gid_is_told_to_and_runs_on_infiniband(host):
    with pytest.raises(AssertionError, match="needs a GID.*--link ib"):
        run_tcp_pair((host, host), "ibv_rc_pingpong")
    infiniband = Host(options=["--link", "ib"])
    run_cleanly((infiniband, infiniband), "ibv_rc_pingpong")


@pytest.mark.parametrize("gid", [0, 2, 3], ids=["ipv4", "ipv6", "link-local"])
def test_every_kind_of_address_works_without_checksum_offload(gid):
    with linked_namespaces() as ends:
        for end in ends:
            end.plain("ethtool", "-K", "cable", "tx", "off")
        run_cleanly(ends, f"ib_write_bw -F -n 100 -x {gid}")


def test_the_window_keeps_many_queue_pairs_from_overrunning_the_socket(isolated):
    wire = isolated.with_options("--wire")
    for operation in ("write", "read"):
        run_tcp_pair((wire, wire), f"ib_{operation}_bw -F -n 50 -s 1048576 -q 8 -b")
    names, values = (line.split() for line in isolated.plain("grep", "^Udp:", "/proc/net/snmp").splitlines())
    assert values[names.index("RcvbufErrors")] == "0"

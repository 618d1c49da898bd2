"""How programs find the library and the device's files."""

import re
import subprocess

DEVICE = "/sys/class/infiniband/verbena0"

READ_IN_BASH = r"""
for file in $(find "$0" -type f | LC_ALL=C sort); do [[ -r $file ]] && echo "$file $(<"$file")"; done
"""
READ_IN_PYTHON = """
import pathlib, sys
for file in sorted(map(str, pathlib.Path(sys.argv[1]).resolve().rglob("*"))):
    if pathlib.Path(file).is_file():
        print(file, open(file).read(), end="")
"""


def test_the_tree_reads_the_same_from_bash_python_and_cpp(host, build):
    from_bash = host.run("bash", "-c", READ_IN_BASH, DEVICE).check().out
    assert f"{DEVICE}/ports/1/gid_attrs/types/0 RoCE v2\n" in from_bash
    assert f"{DEVICE}/ports/1/gids/1 0000:0000:0000:0000:0000:ffff:7f00:0001\n" in from_bash
    assert host.run("/usr/bin/python3", "-c", READ_IN_PYTHON, DEVICE).check().out == from_bash
    assert host.run(build / "bin/read_tree", DEVICE).check().out == from_bash


def test_a_shell_can_list_glob_and_enter_it(host):
    script = "ls -lR /sys/class/infiniband/ >/dev/null; echo /sys//class/infiniband/*/node_guid; " \
             f"cd {DEVICE} && cat node_guid; test -c /dev/infiniband/uverbs0 -a -w /dev/infiniband/uverbs0"
    outcome = host.run("bash", "-ec", script).check()
    path, guid = outcome.out.split()
    assert (path, outcome.err) == ("/sys//class/infiniband/verbena0/node_guid", "")
    assert guid.replace(":", "") in host.run("ibv_devices").out


def symbols(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r" [TW] (\S+)", listing))


def test_the_library_has_every_public_verb_and_exports_nothing_of_its_own(installation):
    ours = symbols(installation / "lib/libverbena.so")
    real = subprocess.check_output(["c++", "-print-file-name=libibverbs.so"], text=True).strip()
    public = {name for name in symbols(real) if "@@IBVERBS_1" in name}
    assert {name for name in public - ours if not name.startswith("ibv_copy_")} == set()
    assert [name for name in ours if "verbena" in name or name.startswith("_Z")] == []


def test_the_library_needs_only_libc_and_libgcc(installation):
    headers = subprocess.check_output(["readelf", "-d", installation / "lib/libverbena.so"], text=True)
    needed = set(re.findall(r"NEEDED.*\[(lib\w+)", headers))
    assert "libc" in needed and needed <= {"libc", "libm", "libgcc_s"}


def test_dlopen_gives_our_verbs_and_still_honours_the_callers_runpath(host, build):
    assert host.run(build / "bin/load_verbs", "libempty_plugin.so").check().out == "verbena0\n"


def test_a_program_built_with_address_sanitizer_runs_and_finds_no_leak(host, build):
    assert host.run(build / "bin/load_verbs_asan").check().out == "verbena0\n"

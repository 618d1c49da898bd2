"""The packages, their man page and completion, and the recipes that can run here."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(*command, **arguments):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **arguments).stdout


@pytest.fixture(scope="module")
def packages(build):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        output_of("cpack", "-B", folder, cwd=build)
        yield Path(folder)


@pytest.fixture(scope="module")
def prefix(packages):
    output_of("tar", "-xf", *packages.glob("verbena-*.tar.gz"), "--one-top-level=moved", "--strip-components=1",
              cwd=packages)
    return packages / "moved"


def test_each_way_of_installing_runs_the_demo_for_an_ordinary_user(host, build, packages, prefix):
    (deb,) = packages.glob("verbena_*.deb")
    assert "libpcap" in output_of("dpkg-deb", "--field", deb, "Depends")
    output_of("dpkg-deb", "--extract", deb, packages / "root")
    output_of("cmake", "--install", build, "--prefix", packages / "installed")
    for installed in (prefix, packages / "root/usr", packages / "installed"):
        user = host.as_nobody()
        user.verbena = installed / "bin/verbena"
        assert user.ask("demo", "--expect-traffic").check().counters["sends_completed"] > 0


def test_the_man_page_has_every_command_and_option(prefix):
    page = (prefix / "share/man/man1/verbena.1").read_text().replace("\\-", "-")
    commands = re.findall(r"^  ([a-z]+) ", output_of(prefix / "bin/verbena", "--help"), re.MULTILINE)
    assert set(commands) == set(re.findall(r"^\.TP\n\.BR? ([a-z]+)", page, re.MULTILINE))
    helps = "".join(output_of(prefix / "bin/verbena", command, "--help") for command in commands)
    assert set(re.findall(r"--[a-z][a-z-]+", helps)) == {"--help", *re.findall(r"--[a-z][a-z-]+", page)}


@pytest.mark.parametrize("typed, offered", [
    ("d", "demo doctor"), ("run --exp", "--expect-traffic"), ("run --link i", "ib iwarp"),
    ("trace --h", "--help --html"), ("run -- ls --li", "")])
def test_completion_offers_commands_options_and_choices(prefix, typed, offered):
    script = """source "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                _verbena "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}" """
    assert output_of("bash", "-c", script, "-", prefix / "share/bash-completion/completions/verbena",
                     prefix / "bin/verbena", *typed.split()).strip() == offered


def test_the_ctest_recipe_runs_its_tests_side_by_side(prefix, tmp_path):
    output_of("cmake", "-S", EXAMPLES / "ctest", "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    log = output_of("ctest", "--test-dir", tmp_path, "-j2", "-V", "--timeout", "60")
    assert log.count("receives_completed=40") == 2


def test_the_github_recipes_variables_give_a_later_step_the_device(prefix, tmp_path):
    (step,) = re.findall(r"run: (.*GITHUB_ENV.*)", (EXAMPLES / "github-actions/rdma-tests.yml").read_text())
    path = {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    output_of("bash", "-c", step, env={**path, "GITHUB_ENV": tmp_path / "variables"})
    variables = dict(line.split("=", 1) for line in (tmp_path / "variables").read_text().splitlines())
    assert "verbena0" in output_of("ibv_devices", env={**path, **variables})


def test_the_recipe_for_a_preload_of_ones_own_keeps_both(host):
    script = "ibv_devices; grep -c libz.so /proc/self/maps"
    listing = host.run(EXAMPLES / "lost-preload/with-own-preload", "libz.so.1", "sh", "-c", script).check().out
    assert "verbena0" in listing

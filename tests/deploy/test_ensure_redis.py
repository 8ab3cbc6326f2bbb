"""scripts/ensure-redis.sh, on a PATH where whatever downloads or installs is a stand-in."""

import shutil
import subprocess

import pytest

from tests.deploy.environments import ROOT

# It leaves a package in the cache that it is given, and `dpkg-deb` makes a Redis of that.
APT_GET = """
for word; do
    case $word in Dir::Cache=*) echo v={version} > "${{word#*=}}/archives/a.deb"; esac
done
"""
DPKG_DEB = """
mkdir -p "$3/usr/bin" "$3/usr/lib/any-linux-gnu"
echo "echo $(cat "$2").0 \\$LD_LIBRARY_PATH" > "$3/usr/bin/redis-server"
chmod +x "$3/usr/bin/redis-server"
"""
CONDA = 'mkdir -p "$5/bin"; echo "echo v=8.2" > "$5/bin/redis-server"; chmod +x "$5/bin/"*'


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "a clone/.venv"


@pytest.fixture
def ensure(tmp_path, prefix):
    for name in ("cat", "chmod", "mkdir", "rm"):
        (tmp_path / name).symlink_to(shutil.which(name))

    def ensure(**programs):
        """The exit status, and the commands that were run."""
        (calls := tmp_path / "calls").write_text("")
        for name, body in ({"sudo": "", "dpkg_deb": DPKG_DEB} | programs).items():
            program = tmp_path / name.replace("_", "-")
            program.write_text(f'#!/bin/sh\necho {program.name} "$@" >> calls\n{body}\n')
            program.chmod(0o755)
        command = ["/bin/sh", ROOT / "scripts/ensure-redis.sh", prefix]
        status = subprocess.run(command, env={"PATH": str(tmp_path)}, cwd=tmp_path).returncode
        return status, calls.read_text().splitlines()

    return ensure


def banner(prefix):
    return subprocess.check_output([prefix / "bin/redis-server", "--version"], text=True)


def test_a_recent_server_is_left_alone(ensure):
    result = ensure(valkey_server="echo 'Valkey server v=8.1.0'", apt_get="")
    assert result == (0, ["valkey-server --version"])


def test_debians_package_is_unpacked_once_and_never_installed(ensure, prefix):
    status, calls = ensure(redis_server="echo v=6.0.16", apt_get=APT_GET.format(version=7))
    assert status == 0
    assert not [call for call in calls if call.startswith("sudo")]
    (install,) = [call for call in calls if " install " in call]
    assert "--download-only" in install
    assert banner(prefix) == f"v=7.0 {prefix}/bin/../redis/usr/lib/any-linux-gnu\n"
    assert ensure() == (0, [])


def test_conda_forge_serves_a_system_whose_package_is_too_old(ensure, prefix):
    assert ensure(apt_get=APT_GET.format(version=6), conda=CONDA)[0] == 0
    assert banner(prefix) == "v=8.2\n"


@pytest.mark.parametrize("apt_get", [APT_GET.format(version=6), "exit 100"], ids=["old", "offline"])
def test_failure_says_what_to_do_and_leaves_nothing_behind(ensure, prefix, capfd, apt_get):
    assert ensure(apt_get=apt_get)[0] == 1
    assert "Put redis-server or valkey-server on PATH" in capfd.readouterr().err
    assert list(prefix.rglob("*")) == [prefix / "bin"]

"""Python environments that hold given requirements and nothing else, made of links to this one."""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def declared(group):
    script = ROOT / "scripts/requirements.py"
    return subprocess.check_output([sys.executable, script, group], text=True).splitlines()


def closure(requirements):
    """The installed distributions that pip would fetch for these requirements."""
    found, seen = {}, set()
    waiting = [r for r in map(Requirement, requirements) if not r.marker or r.marker.evaluate()]
    while waiting:
        requirement = waiting.pop()
        package = distribution(requirement.name)
        assert requirement.specifier.contains(package.version, prereleases=True), requirement
        found[package.name] = package
        for extra in {"", *requirement.extras}:
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                needs = map(Requirement, package.requires or [])
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return list(found.values())


def environment(folder, requirements):
    """Return the new environment's `python`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": folder}))
    for package in closure(requirements):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(package.locate_file(name))
    return folder / "bin/python"

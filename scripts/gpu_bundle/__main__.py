"""Write the bundle that checks a GPU on a machine with no network: `make gpu-bundle`.

That machine is x86-64 Linux with Python 3.12, a CUDA build of torch, Triton, nvcc and a C++
compiler, and the packages of `EXPECTED`. The bundle holds the rest.
"""

import gzip
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from packaging.utils import canonicalize_name

from tests.deploy.environments import ROOT, closure, declared

LIMIT = 56 * 2**20
PROJECT = ["benchmarks", "gateway", "kernels", "protocol", "scripts", "src", "tests", "worker"]
PROJECT += ["LICENSE", "pyproject.toml"]
TOOLS = ["pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist", "apache-tvm-ffi"]
PACKERS = ["auto-round", "compressed-tensors", "loguru"]  # Tests need none of their dependencies.
# Large, and any recent version will do. Tests and FlashInfer also import hypothesis, einops,
# ninja, nvidia-ml-py, requests and tabulate.
EXPECTED = {"hf-xet", "numpy", "pillow", "psutil", "pygments", "pyyaml", "regex", "safetensors"}
EXPECTED |= {"sentencepiece", "tokenizers", "uvloop"}
WHEELS = ["--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]
WHEELS += [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 36)]
WHEELS += ["--platform=manylinux2014_x86_64", "--platform=manylinux1_x86_64"]
# FlashInfer's headers, the sources that we have it build, and what builds them.
TO_COMPILE = re.compile(
    r"flashinfer/(jit|data/(include|spdlog|cutlass|cccl))/.*"
    r"|flashinfer/data/csrc/"
    r"(\w+\.(h|cuh|inc|jinja)|batch_(prefill|mla)\w*\.cu)"
)
LIST_MODULES = """
import sys, flashinfer
for name, module in list(sys.modules.items()):
    if "flashinfer" in name:
        print(getattr(module, "__file__", ""))
"""


def carried():
    """Pinned as they are installed here, which is how they were tested."""
    there = EXPECTED | {canonicalize_name(each.name) for each in closure(["torch"])}
    there -= {"typing-extensions", "filelock"}  # Others need newer ones than torch does.
    found = closure(declared("base") + TOOLS) + list(map(distribution, PACKERS))
    return [f"{x.name}=={x.version}" for x in found if canonicalize_name(x.name) not in there]


def add_project(bundle):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)

    for name in git("ls-files", "-z", "-co", "--exclude-standard", *PROJECT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            _copy(ROOT / name, bundle / name)
    (bundle / "COMMIT").write_text(git("describe", "--always", "--dirty", "--abbrev=12"))
    shutil.copy(Path(__file__).with_name("run.sh"), bundle)


def add_packages(site):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*pip, *WHEELS, "--target", site, *carried()], check=True)


def add_flashinfer(site):
    """Of its Python, the folders that importing it enters. Most of the rest is for other cards."""
    loaded = subprocess.check_output([sys.executable, "-c", LIST_MODULES], text=True)
    entered = {Path(line).parent for line in loaded.splitlines()}
    for file in distribution("flashinfer-python").files:
        is_python = file.suffix in (".py", ".json") and file.locate().parent in entered
        is_wanted = is_python or TO_COMPILE.fullmatch(str(file)) or file.name == "METADATA"
        if (is_wanted and file.suffix != ".pyc") or file.name.startswith("LICENSE"):
            _copy(file.locate().resolve(), site / file)


def add_redis(bundle):
    """With its libraries and their loader, so that the other machine's versions do not matter."""
    home = Path(sys.prefix, "redis")  # Where `make redis` may have put one, behind a script.
    path = os.pathsep.join([str(home / "usr/bin"), str(home / "bin"), *os.get_exec_path()])
    server = shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)
    env = os.environ | {"LD_LIBRARY_PATH": str(home / "usr/lib/x86_64-linux-gnu")}
    libraries = re.findall(
        r"(/\S+) \(0x", subprocess.check_output(["ldd", server], env=env, text=True)
    )
    for library in map(Path, libraries):
        _copy(library.resolve(), bundle / "redis" / library.name)
    _copy(Path(server).resolve(), bundle / "redis/redis-server")
    (bundle / "bin").mkdir()
    (bundle / "bin/redis-server").write_text(
        "#!/bin/sh\nhome=${0%/*}/../redis\n"
        'exec "$home/ld-linux-x86-64.so.2" --library-path "$home" "$home/redis-server" "$@"\n'
    )
    (bundle / "bin/redis-server").chmod(0o755)


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target, follow_symlinks=False)


def _anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=int(entry.mtime), deep=False)


def main(path):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("The bundle takes this machine's Redis, so build it on x86-64 Linux")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder)
        bundle.chmod(0o755)
        add_project(bundle)
        add_packages(bundle / "site")
        add_flashinfer(bundle / "site")
        add_redis(bundle)
        with (
            gzip.open(path, "wb", compresslevel=6) as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            archive.add(bundle, "gpu-bundle", filter=_anonymous)
    size = path.stat().st_size
    print(f"{path}: {size / 2**20:.1f} MiB. Unpack it, and run gpu-bundle/run.sh.")
    if size > LIMIT:
        sys.exit(f"That is over the limit of {LIMIT // 2**20} MiB; leave more of FlashInfer out")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

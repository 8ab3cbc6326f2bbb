import ast
import subprocess
import sys
import urllib.request
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.environments import ROOT, closure, declared, environment
from tests.support.processes import Process, clean_env, free_port

SOURCE = ["gateway", "kernels", "protocol", "worker", "src/tailrace"]
FROM_EXTRAS = {"flashinfer", "matplotlib", "opentelemetry"}
FROM_TORCHS_CUDA_BUILD = {"triton"}


def imported_packages(folders):
    modules = set()
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    return packages - {*sys.stdlib_module_names, "tailrace"}


def test_every_import_of_the_source_is_a_declared_dependency():
    names = {canonicalize_name(Requirement(line).name) for line in declared("base")}
    provided = {
        package
        for package, distributions in packages_distributions().items()
        if names & set(map(canonicalize_name, distributions))
    }
    imported = imported_packages(SOURCE)
    assert {"torch", "aiohttp"} <= imported
    assert imported - provided <= FROM_EXTRAS | FROM_TORCHS_CUDA_BUILD


def test_every_declared_dependency_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(Requirement(line).name) for line in lines if line[0] != "#"}
    wanted = {Requirement(line).name for line in declared("base") + declared("dev")}
    wanted |= {package.name for package in closure(declared("gateway"))}
    assert set(map(canonicalize_name, wanted)) <= pinned


def test_the_gateways_share_of_the_dependencies_runs_a_gateway_and_has_no_torch(
    tmp_path, redis_server, cell
):
    python = environment(tmp_path / "env", declared("gateway"))
    tailrace = [python, "-m", "tailrace"]
    env = clean_env(
        PYTHONPATH=str(ROOT / "src"), TAILRACE_REDIS_URL=redis_server.url, TAILRACE_CELL=cell
    )
    port = free_port()

    def ready():
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/ready", timeout=5):
                return True
        except OSError:
            return False

    command = [*tailrace, "gateway", "--port", port]
    with Process(command, tmp_path / "log", env=env, cwd=tmp_path) as gateway:
        gateway.wait_until(ready)
    worker = subprocess.run(
        [*tailrace, "worker", "--model", "any"], env=env, cwd=tmp_path, capture_output=True
    )
    assert worker.stderr.startswith(b"Error: A worker needs PyTorch")

"""What the chart renders. No cluster is involved."""

import json
import os
import re
import subprocess
import sys
import time

import kubernetes_validate
import pytest
import yaml

from tailrace.gateway.serving.relay import LAST_WRITE_TIMEOUT
from tailrace.protocol.queue.cell import Keys
from tests.deploy.environments import ROOT
from tests.deploy.helm.cluster import api_server
from tests.deploy.helm.keda import Scaler
from tests.deploy.helm.support import CHART, SCALING, Refused, Release, helm, needs_helm

pytestmark = needs_helm

ODD_NAME = "my org/modèl: 50%2F+{v1}~$(HOME)"
FULL = SCALING | {
    "cell": "1",
    "env": [{"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4318"}],
    "images": {"registry": "registry.example/llm", "tag": "7", "pullSecrets": ["pull"]},
    "pools": [
        {
            "name": "large",
            "model": "Qwen/Qwen3-32B",
            "gpus": 2,
            "gracePeriod": 120,
            "flags": {
                "max-model-len": 1_000_000,
                "stream-interval": 0.05,
                "trust-remote-code": False,
                "default-template-kwargs": {"enable_thinking": False},
            },
            "cache": {"accessMode": "ReadWriteMany", "storageClass": "shared"},
            "autoscaling": {"minReplicas": 2},
            "podSpec": {
                "runtimeClassName": "nvidia",
                "securityContext": {"fsGroup": 7},
                "tolerations": [{"key": "spot", "operator": "Exists"}],
            },
        },
        {"name": "odd", "model": "/models/odd", "servedName": ODD_NAME},
        {
            "name": "fixed",
            "model": "org/fixed",
            "replicas": 3,
            "gracePeriod": 0,
            "autoscaling": {"enabled": False},
            "cache": {"volume": {"hostPath": {"path": "/var/cache/models"}}},
        },
    ],
    "gateway": {
        "replicas": 1,
        "tlsSecret": "inner-tls",
        "flags": {"cors-origin": ["https://a.example", "https://b.example"]},
    },
    "ingress": {"enabled": True, "className": "nginx", "host": "llm.example", "tlsSecret": "tls"},
    "monitoring": {"serviceMonitor": True, "rules": True, "labels": {"release": "prometheus"}},
    "secrets": {
        "apiKey": {"value": "sesame-1,sesame-2"},
        "keyFile": {"value": '[team]\nkey = "sesame-3"\n', "key": "teams"},
        "hfToken": {"value": "sesame-hub"},
        "redisPassword": {"value": "sesame/@:"},
    },
}
EXTERNAL = SCALING | {
    "redis": {
        "external": {
            "addresses": ["a.example:26379", "b.example:26379"],
            "sentinelMaster": "queue",
            "tls": True,
            "caSecret": "authority",
        }
    },
    "secrets": {
        name: {"existingSecret": "theirs", "key": name}
        for name in ("apiKey", "hfToken", "redisPassword", "sentinelPassword")
    },
}
EXISTING = {"theirs": {name: f"their-{name}" for name in EXTERNAL["secrets"]}}
EXISTING["authority"] = {"ca.crt": "a certificate"}
DOCUMENTED = yaml.safe_load(
    re.search(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[1]
)
VALUES = {"default": {}, "full": FULL, "external": EXTERNAL, "documented": DOCUMENTED}


@pytest.fixture(scope="module", params=VALUES)
def release(request):
    secrets = EXISTING | {"huggingface": {"token": "hf_token"}}
    return Release(VALUES[request.param], secrets=secrets)


@pytest.fixture(scope="module")
def full():
    return Release(FULL)


def components(release, *kinds):
    found = [item for kind in kinds for item in release.all(kind)]
    return [item["metadata"]["labels"]["app.kubernetes.io/component"] for item in found]


@pytest.mark.parametrize("values", [{}, FULL], ids=["default", "full"])
def test_chart_passes_lint(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=values)


@pytest.mark.parametrize(("name", "version"), [("full", "1.27"), ("external", "1.37")])
def test_objects_fit_the_strict_schemas_of_kubernetes(name, version):
    for item in Release(VALUES[name]).objects:
        if not item["apiVersion"].startswith(("keda.sh/", "monitoring.coreos.com/")):
            assert kubernetes_validate.validate(item, version, strict=True) == version


def test_gateway_expects_each_pools_model_and_keda_watches_its_queue(release):
    gateway, served = release.settings("gateway"), []
    for component in set(components(release, "Deployment")) - {"gateway"}:
        worker = release.settings(component)
        served += worker.names
        assert (worker.redis_url, worker.cell) == (gateway.redis_url, gateway.cell)
        is_scaled = component in components(release, "ScaledObject")
        assert ("replicas" in release.get("Deployment", component)["spec"]) != is_scaled
        if is_scaled:
            stream = Scaler(release, component).given["stream"]
            assert stream == Keys(worker.cell).queue(worker.names[0])
    assert sorted(gateway.expect_models) == sorted(served)
    assert gateway.api_keys
    assert gateway.port == release.container("gateway")["ports"][0]["containerPort"]


def test_each_process_can_drain_before_it_is_killed(release):
    for component in components(release, "Deployment"):
        needed = release.settings(component).grace_period + 2 * LAST_WRITE_TIMEOUT
        if hooks := release.container(component).get("lifecycle"):
            needed += int(hooks["preStop"]["exec"]["command"][1])
        if component != "gateway":
            needed += 1800  # For the jobs that no other worker can continue.
        assert release.pod(component)["terminationGracePeriodSeconds"] > needed


def test_pods_are_unprivileged_and_get_no_variables_from_services(release):
    users = {re.search(r"USER (\d+)", f.read_text())[1] for f in ROOT.glob("deploy/*.Dockerfile")}
    for component in components(release, "Deployment", "StatefulSet"):
        pod, container = release.pod(component), release.container(component)
        assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
        assert pod["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        if component != "redis":
            assert {str(pod["securityContext"]["runAsUser"])} == users
            mounts = {mount["name"] for mount in container["volumeMounts"]}
            assert mounts == {volume["name"] for volume in pod["volumes"]}


def test_each_selector_finds_its_own_pods_alone(release):
    workloads = release.all("Deployment") + release.all("StatefulSet")
    for item in workloads + release.all("Service") + release.all("PodDisruptionBudget"):
        selector = item["spec"]["selector"].get("matchLabels", item["spec"]["selector"])
        found = [
            workload["metadata"]["name"]
            for workload in workloads
            if selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()
        ]
        assert found == [item["metadata"]["name"]]


def test_budgets_let_one_pod_go_even_from_a_pool_at_its_smallest(full):
    budgets = {
        c: full.get("PodDisruptionBudget", c)["spec"] for c in components(full, "Deployment")
    }
    kept = {component: spec["minAvailable"] for component, spec in budgets.items()}
    assert kept == {"gateway": 0, "worker-large": 1, "worker-odd": 0, "worker-fixed": 2}
    assert {spec["unhealthyPodEvictionPolicy"] for spec in budgets.values()} == {"AlwaysAllow"}


def test_values_of_any_type_reach_the_settings_as_written(full):
    large, gateway = full.settings("worker-large"), full.settings("gateway")
    assert (large.max_model_len, large.stream_interval, large.grace_period) == (10**6, 0.05, 120)
    assert large.default_template_kwargs == {"enable_thinking": False}
    assert large.trust_remote_code is False
    assert full.settings("worker-odd").names == (ODD_NAME,)
    assert full.settings("worker-fixed").grace_period == 0
    assert gateway.cors_origins == ("https://a.example", "https://b.example")


def test_flag_that_is_null_is_left_out():
    release = Release(
        {
            "poolDefaults": {"flags": {"max-model-len": 8192}},
            "pools": [{"name": "a", "model": "m", "flags": {"max-model-len": None}}],
            "gateway": {"flags": {"cors-origin": None}},
        }
    )
    assert release.settings("worker-a").max_model_len is None
    assert release.settings("gateway").cors_origins == ()


def test_pool_over_nodes_is_one_group_whose_pods_find_the_first_and_share_a_secret():
    pool = {"name": "big", "model": "m", "gpus": 8, "nodes": 2}
    release = Release({"pools": [pool]})
    for item in release.objects:
        kubernetes_validate.validate(item, "1.37", strict=True)
    group, service = (release.get(kind, "worker-big") for kind in ("StatefulSet", "Service"))
    name, settings = service["metadata"]["name"], release.settings("worker-big")
    assert (group["spec"]["replicas"], group["spec"]["serviceName"]) == (2, name)
    assert settings.master_addr == f"{group['metadata']['name']}-0.{name}.llm.svc.cluster.local"
    assert (settings.nnodes, settings.node_rank, settings.tensor_parallel_size) == (2, 1, 16)
    assert len(settings.node_secret) >= 32
    assert "ephemeral" in release.pod("worker-big")["volumes"][0]
    with pytest.raises(Refused, match="at most 1 replica"):
        Release({"pools": [pool | {"replicas": 2}]})
    with pytest.raises(Refused, match="node-secret"):  # It would be in the pods' arguments.
        Release({"pools": [pool | {"flags": {"node-secret": "abcdefgh" * 4}}]})


def test_pool_with_gpus_gets_them_with_the_cuda_image_and_shared_memory(full):
    pod, container = full.pod("worker-large"), full.container("worker-large")
    settings = full.settings("worker-large")
    assert (settings.device, settings.tensor_parallel_size) == ("cuda", 2)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert container["image"] == "registry.example/llm/tailrace-worker-cuda:7"
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in pod["volumes"]
    assert (pod["runtimeClassName"], pod["securityContext"]["fsGroup"]) == ("nvidia", 7)
    assert full.settings("worker-odd").device == "cpu"
    assert not full.container("worker-odd")["resources"]


def test_pools_own_tolerations_do_not_keep_it_off_the_nodes_with_gpus(full):
    tolerations = full.pod("worker-large")["tolerations"]
    assert [toleration["key"] for toleration in tolerations] == ["spot", "nvidia.com/gpu"]
    assert "tolerations" not in full.pod("worker-odd")


def test_workers_share_a_claim_only_if_all_can_mount_it(full):
    def cache(release, pool):
        return release.pod(f"worker-{pool}")["volumes"][0]

    for release, pool, mode in [(Release({}), "smol", "Once"), (full, "large", "Many")]:
        (claim,) = release.all("PersistentVolumeClaim")
        assert claim["spec"]["accessModes"] == [f"ReadWrite{mode}"]
        name = claim["metadata"]["name"]
        assert cache(release, pool)["persistentVolumeClaim"] == {"claimName": name}
    assert "ephemeral" in cache(full, "odd")
    assert "hostPath" in cache(full, "fixed")


def memory(**sizes):
    return {"resources": {kind: {"memory": size} for kind, size in sizes.items()}}


@pytest.mark.parametrize(
    ("pool", "size", "expected"),
    [
        ({}, None, {}),
        ({"gpus": 1} | memory(limits="9Gi"), None, {"limits": "9Gi"}),
        ({"gpus": 1, "hostCache": 0}, 0, {}),
        ({"gpus": 2}, 2**33, {"requests": str(2**33)}),
        ({"gpus": 1, "nodes": 2} | memory(requests=10**9), 2**33, {"requests": "5294967296"}),
        (
            {"hostCache": "2G"} | memory(requests="500M", limits="1.5Gi"),
            2 * 10**9,
            {"requests": "2500000000", "limits": "3610612736"},
        ),
    ],
)
def test_host_tier_is_within_what_its_pod_asks_for(pool, size, expected):
    release = Release({"pools": [{"name": "a", "model": "m"} | pool]})
    assert release.settings("worker-a").host_cache_size == size
    resources = release.container("worker-a")["resources"]
    assert {kind: x["memory"] for kind, x in resources.items() if "memory" in x} == expected


def test_disk_tier_gets_room_on_the_cache_volume():
    release = Release({"poolDefaults": {"diskCache": "200Gi"}})
    settings, (claim,) = release.settings("smol"), release.all("PersistentVolumeClaim")
    assert (str(settings.disk_cache), settings.disk_cache_size) == ("/cache/kv", 200 * 2**30)
    assert claim["spec"]["resources"]["requests"]["storage"] == "260Gi"
    assert Release({}).settings("smol").disk_cache is None


def test_worker_has_hours_to_start_and_passes_its_probes_only_while_its_file_is_fresh(tmp_path):
    release, file = Release({}), tmp_path / "ready"
    container, path = release.container("smol"), str(release.settings("smol").health_file)

    def passes(probe, age=None):
        if age is not None:
            file.touch()
            os.utime(file, (time.time() - age,) * 2)
        _, *arguments = container[f"{probe}Probe"]["exec"]["command"]
        command = [sys.executable, *(word.replace(path, str(file)) for word in arguments)]
        return subprocess.run(command, capture_output=True).returncode == 0

    startup = container["startupProbe"]
    allowed = startup["periodSeconds"] * startup["failureThreshold"]
    assert (
        3 * 3600 <= allowed < release.get("Deployment", "smol")["spec"]["progressDeadlineSeconds"]
    )
    assert not passes("startup")
    assert not passes("startup", startup["initialDelaySeconds"])  # Left by a crashed container.
    assert passes("startup", 1)
    assert passes("readiness", 1)
    assert not passes("readiness", 60)
    assert passes("liveness", 60)
    assert not passes("liveness", 600)


def test_secrets_are_only_in_a_secret_and_reach_only_who_needs_them(full):
    assert "sesame" not in json.dumps([i for i in full.objects if i["kind"] != "Secret"])
    for component in components(full, "Deployment", "StatefulSet"):
        command, env = full.process(component)
        assert "sesame" not in str(command)
        assert ("sesame-1" in str(env)) == (component == "gateway")
        assert (env.get("HF_TOKEN") == "sesame-hub") == component.startswith("worker")


def mounted(release, path):
    """The Secret and the key that the gateway finds at `path`."""
    mounts, volumes = (
        release.container("gateway")["volumeMounts"],
        release.pod("gateway")["volumes"],
    )
    (mount,) = (each for each in mounts if each["mountPath"] == str(path.parent))
    assert "subPath" not in mount
    (secret,) = (each["secret"] for each in volumes if each["name"] == mount["name"])
    (key,) = (item["key"] for item in secret["items"] if item["path"] == path.name)
    return {"name": secret["secretName"], "key": key}


def test_key_file_is_mounted_and_changes_with_no_restart(full):
    path = full.settings("gateway").key_file
    assert full.secret(mounted(full, path)) == FULL["secrets"]["keyFile"]["value"]
    edit = {"keyFile": {"value": "# Nobody.", "key": "teams"}}
    edited = Release(FULL | {"secrets": FULL["secrets"] | edit})
    assert edited.get("Deployment", "gateway") == full.get("Deployment", "gateway")


def test_with_a_certificate_whatever_calls_the_gateway_uses_https(full):
    settings = full.settings("gateway")
    assert mounted(full, settings.ssl_certfile) == {"name": "inner-tls", "key": "tls.crt"}
    assert mounted(full, settings.ssl_keyfile) == {"name": "inner-tls", "key": "tls.key"}
    for release, scheme in ((full, "HTTPS"), (Release({}), "HTTP")):
        probes = [v for k, v in release.container("gateway").items() if k.endswith("Probe")]
        assert [probe["httpGet"]["scheme"] for probe in probes] == [scheme] * 3
    (endpoint,) = full.get("ServiceMonitor", "monitoring")["spec"]["endpoints"]
    assert endpoint["scheme"] == "https"
    assert endpoint["tlsConfig"] == {"serverName": "tailrace-gateway.llm.svc"}
    annotations = full.get("Ingress", "gateway")["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/backend-protocol"] == "HTTPS"


def test_shared_variables_reach_gateways_and_workers(full):
    for component in components(full, "Deployment"):
        assert full.process(component)[1]["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://collector:4318"


def test_existing_secrets_and_an_external_redis_replace_the_charts_own():
    release = Release(EXTERNAL, secrets=EXISTING)
    assert not release.all("Secret") + release.all("StatefulSet")
    gateway = release.settings("gateway")
    assert gateway.api_keys == ("their-apiKey",)
    assert gateway.redis_url == (
        "rediss+sentinel://:their-redisPassword@a.example:26379,b.example:26379/queue/0"
        "?sentinel_password=their-sentinelPassword&ssl_ca_certs=/etc/redis-ca/ca.crt"
    )


def test_upgrade_keeps_the_secrets_that_the_install_generated():
    installed, values = Release({}), {"gateway": {"replicas": 3}}
    with api_server(installed) as options:
        upgraded = Release(values, *options, "--is-upgrade")
    assert upgraded.secrets == installed.secrets != Release(values).secrets
    for kind, component in [("Deployment", "smol"), ("StatefulSet", "redis")]:
        assert upgraded.get(kind, component) == installed.get(kind, component)


def test_service_monitor_scrapes_the_gateways_with_a_key_that_they_accept(full):
    monitor, service = full.get("ServiceMonitor", "monitoring"), full.get("Service", "gateway")
    (endpoint,) = monitor["spec"]["endpoints"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    key = full.secret(endpoint["authorization"]["credentials"])
    assert full.settings("gateway").api_keys == ("sesame-1", "sesame-2", key)


def test_prometheus_rule_holds_the_recording_and_alert_rules_unchanged(full):
    files = [ROOT / "deploy/prometheus" / name for name in ("rules.yml", "alerts.yml")]
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    assert full.get("PrometheusRule", "monitoring")["spec"] == {"groups": groups}


def test_longest_names_fit_kubernetes_and_keda():
    pools = [{"name": "p" * 16, "model": "m"}]
    assert Scaler(Release(SCALING | {"pools": pools}, name="r" * 53), "p" * 16)


def test_services_have_valid_names_though_the_releases_begins_with_a_digit():
    names = {service["metadata"]["name"] for service in Release({}, name="7b").all("Service")}
    assert names == {"tailrace-7b-gateway", "tailrace-7b-redis"}


def test_charts_version_is_the_packages():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"pools": [{"name": "a", "model": "m", "gpu": 1}]}, "gpu"),
        ({"gateway": {"flags": {"api-key": "k"}}}, "api-key"),
        ({"pools": [{"name": name, "model": "m"} for name in "ab"]}, "pools a and b clash"),
        ({"poolDefaults": SCALING["poolDefaults"] | {"flags": {"max-sequences": 4}}}, "to 4"),
        ({"redis": {"external": {"addresses": ["a:1", "b:1"]}}}, "need a sentinelMaster"),
        ({"redis": {"external": {"tls": True}}}, "no addresses"),
        ({"secrets": {"apiKey": {"value": "k", "existingSecret": "s"}}}, "remove one"),
    ],
)
def test_values_that_cannot_work_are_refused(values, error):
    with pytest.raises(Refused, match=error):
        Release(values)

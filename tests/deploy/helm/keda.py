"""A stand-in for KEDA. Its names and rules are those in KEDA's source: `apis/keda/v1alpha1`, and
`redis_scaler.go`, `redis_streams_scaler.go` and `metrics_api_scaler.go` in `pkg/scalers`. KEDA
ignores a name that it does not know, so this refuses one."""

import json
import math
import re
import urllib.request

import redis
from prometheus_client.parser import text_string_to_metric_families

SPEC = {
    "scaleTargetRef": dict,
    "triggers": list,
    "pollingInterval": int,
    "cooldownPeriod": int,
    "minReplicaCount": int,
    "maxReplicaCount": int,
}
TRIGGER = {"type", "metadata", "metricType", "authenticationRef"}
# Without `consumerGroup`, which would make it count pending entries or lag in place of XLEN.
METADATA = {
    *("stream", "streamLength", "activationLagCount", "databaseIndex", "enableTLS"),
    *("address", "addresses", "username", "sentinelMaster", "sentinelUsername"),
    *("url", "format", "valueLocation", "targetValue", "authMode"),
}
CREDENTIALS = {"password", "sentinelPassword", "ca", "token"}
TOLERANCE = 0.1  # Kubernetes leaves a pool alone that is this near its target.


class Scaler:
    def __init__(self, release, component):
        self.spec = release.get("ScaledObject", component)["spec"]
        assert all(type(value) is SPEC[name] for name, value in self.spec.items())
        target = release.get("Deployment", component)["metadata"]["name"]
        assert self.spec["scaleTargetRef"] == {"name": target}
        assert len(f"keda-hpa-{target}") <= 63
        (trigger,) = self.spec["triggers"]
        assert set(trigger) <= TRIGGER
        assert trigger["metricType"] == "AverageValue"
        assert set(trigger["metadata"]) <= METADATA
        assert all(type(value) is str for value in trigger["metadata"].values())
        self.type, self.given = trigger["type"], dict(trigger["metadata"])
        if reference := trigger.get("authenticationRef"):
            authentication = release.get("TriggerAuthentication", component)
            assert reference == {"name": authentication["metadata"]["name"]}
            for source in authentication["spec"]["secretTargetRef"]:
                assert source["parameter"] in CREDENTIALS
                self.given[source["parameter"]] = release.secret(source)

    def length(self):
        if self.type == "metrics-api":
            return self._scrape()
        with self._connect() as client:
            return client.xlen(self.given["stream"])

    def is_active(self):
        return self.length() > int(self.given.get("activationLagCount", 0))

    def replicas(self, current):
        """How many workers there will be, once any cooldown is over."""
        if not self.is_active():
            return self.spec["minReplicaCount"]
        wanted = self.length() / int(self.given.get("targetValue") or self.given["streamLength"])
        if current and abs(wanted / current - 1) <= TOLERANCE:
            return current
        return min(math.ceil(wanted), self.spec["maxReplicaCount"])

    def _scrape(self):
        """The first sample that the selector matches. With none, KEDA fails too."""
        given = self.given
        assert (given["format"], given["authMode"]) == ("prometheus", "bearer")
        name, label, value = re.fullmatch(r"(\w+)\{(\w+)=(.+)\}", given["valueLocation"]).groups()
        headers = {"Authorization": f"Bearer {given['token']}"}
        with urllib.request.urlopen(urllib.request.Request(given["url"], headers=headers)) as reply:
            families = {x.name: x for x in text_string_to_metric_families(reply.read().decode())}
        return next(x.value for x in families[name].samples if x.labels[label] == json.loads(value))

    def _connect(self):
        get = self.given.get
        addresses = [text.rsplit(":", 1) for text in get("address", get("addresses")).split(",")]
        tls = {"true": {"ssl": True, "ssl_ca_data": get("ca")}, "false": {}}[get("enableTLS")]
        options = tls | {"username": get("username"), "password": get("password")}
        options["db"] = int(get("databaseIndex", 0))
        if self.type == "redis-streams":
            return redis.Redis(*addresses[0], **options)
        assert self.type == "redis-sentinel-streams"
        login = {"username": get("sentinelUsername"), "password": get("sentinelPassword")}
        sentinels = redis.Sentinel(addresses, sentinel_kwargs=tls | login)
        return sentinels.master_for(get("sentinelMaster"), **options)

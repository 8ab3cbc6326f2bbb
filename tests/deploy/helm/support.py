"""The chart as Helm renders it, and its containers as the kubelet would start them."""

import base64
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile

import pytest
import yaml

from tailrace.cli.common.options import build_settings, given
from tailrace.cli.main import main
from tailrace.gateway.settings import GatewaySettings
from tailrace.worker.settings import WorkerSettings
from tests.deploy.environments import ROOT

CHART = ROOT / "deploy/helm"
SCALING = {"poolDefaults": {"autoscaling": {"enabled": True}}}
_POD_INDEX = "metadata.labels['apps.kubernetes.io/pod-index']"

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


class Refused(Exception):
    """Helm's error."""


@functools.cache
def _helm(arguments, values):
    command = ["helm", *arguments, CHART, "--values=-", "--namespace=llm"]
    with tempfile.TemporaryDirectory() as home:  # So that it never finds the user's cluster.
        env = {"PATH": os.environ["PATH"], "HOME": home}
        result = subprocess.run(command, input=values, env=env, capture_output=True, text=True)
    if result.returncode:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def helm(*arguments, values):
    return _helm(arguments, json.dumps(values))


class Release:
    """`secrets` are those that exist beforehand, as text by name and key."""

    def __init__(self, values, *options, secrets=None, name="tailrace"):
        text = helm("template", *options, name, values=values)
        self.objects = list(filter(None, yaml.load_all(text, yaml.CSafeLoader)))
        self.secrets = dict(secrets or {})
        for secret in self.all("Secret"):
            data = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            self.secrets[secret["metadata"]["name"]] = data

    def all(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    def get(self, kind, component):
        (found,) = (i for i in self.all(kind) if i["metadata"]["name"].endswith(f"-{component}"))
        return found

    def pod(self, component):
        is_set = any(i["metadata"]["name"].endswith(component) for i in self.all("StatefulSet"))
        kind = "StatefulSet" if is_set else "Deployment"
        return self.get(kind, component)["spec"]["template"]["spec"]

    def container(self, component):
        return self.pod(component)["containers"][0]

    def secret(self, reference):
        return self.secrets[reference["name"]][reference["key"]]

    def process(self, component):
        """Its command line and its variables, with references expanded."""
        container, env = self.container(component), {}

        def expand(text):
            return re.sub(r"\$(\$)|\$\((\w+)\)", lambda m: m[1] or env.get(m[2], m[0]), text)

        for variable in container["env"]:
            if "value" in variable:
                env[variable["name"]] = expand(variable["value"])
            elif field := variable["valueFrom"].get("fieldRef"):  # As in a set's second pod.
                env[variable["name"]] = {_POD_INDEX: "1"}[field["fieldPath"]]
            else:
                env[variable["name"]] = self.secret(variable["valueFrom"]["secretKeyRef"])
        return [expand(word) for word in container["command"] + container.get("args", [])], env

    def settings(self, component):
        """What our command line makes of them."""
        (program, name, *arguments), env = self.process(component)
        command = main.commands[name]
        assert program == "tailrace"
        known = {option.envvar for option in command.params}
        assert {variable for variable in env if variable.startswith("TAILRACE_")} <= known
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", env)
            values = given(command.make_context(name, arguments).params)
        return build_settings({"gateway": GatewaySettings, "worker": WorkerSettings}[name], values)

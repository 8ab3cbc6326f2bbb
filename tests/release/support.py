"""What the recording and the tests both do. It must run on the release, so it uses no internals."""

import http.client
import inspect
import json
import re
from importlib.metadata import entry_points

import click
from prometheus_client.parser import text_string_to_metric_families

import tailrace

API_KEY = "release-key"
MODEL = "m"
CELL = "main"


def send(port, method, path, body=None, **headers):
    """Returns the response, still unread. An underscore in a header's name stands for a dash."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request(method, path, body and json.dumps(body), headers | {"Connection": "close"})
    return connection.getresponse()


def read(port, path, body=None):
    with send(port, "POST" if body else "GET", path, body) as response:
        text = response.read().decode()
    assert response.status == 200, text
    return text


def frames(response):
    """The id and the data of each event of a stream, apart from pings."""
    fields = {}
    for line in response:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        fields[name] = value
        if line == b"\n":
            if "id" in fields:
                yield [fields["id"], fields["data"]]
            fields = {}


def streamed_text(events):
    """Of a stream in any of the four APIs."""
    text = ""
    for event in (json.loads(data) for _, data in events if data != "[DONE]"):
        match event:
            case (
                {"choices": [{"delta": {"content": str(piece)}} | {"text": piece}]}
                | {"type": "content_block_delta", "delta": {"text": piece}}
                | {"type": "response.output_text.delta", "delta": piece}
            ):
                text += piece
    return text


def answers(results):
    """The id of each batch line's reply, and its text."""
    bodies = {each["custom_id"]: each["response"]["body"] for each in map(json.loads, results)}
    assert len(bodies) == len(results)
    return {name: [body["id"], body["choices"][0]["text"]] for name, body in sorted(bodies.items())}


def counters(port):
    """The fleet's counters that are above zero, by name and labels."""
    return {
        f"{sample.name}{sorted(sample.labels.values())}": sample.value
        for family in text_string_to_metric_families(read(port, "/metrics"))
        for sample in family.samples
        if re.fullmatch(r"tailrace_(?!gateway).*_(total|count)", sample.name) and sample.value
    }


def metrics(port):
    return sorted(
        {
            f"{family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"
            for family in text_string_to_metric_families(read(port, "/metrics"))
            for sample in family.samples
            if sample.name.startswith("tailrace_")
        }
    )


def routes(port):
    paths = json.loads(read(port, "/openapi.json"))["paths"]
    return sorted(f"{method.upper()} {path}" for path in paths for method in paths[path])


def commands(command=None, words="tailrace"):
    """A line for each command, for each way to spell each parameter, and for each choice."""
    if command is None:
        command = entry_points(group="console_scripts")["tailrace"].load()
    context, lines = click.Context(command), [words]
    for parameter in command.params:
        shape = parameter.make_metavar(context)
        traits = " required" * parameter.required + " repeatable" * parameter.multiple
        if isinstance(parameter, click.Argument):
            lines.append(f"{words} {shape}")
            continue
        variable = f" ${parameter.envvar}" if parameter.envvar else ""
        choices = re.fullmatch(r"\[(.*\|.*)\]", shape)
        values = [""] if parameter.is_flag else choices[1].split("|") if choices else [shape]
        lines += [
            f"{words} {name}{value and '='}{value}{variable}{traits}"
            for name in parameter.opts
            for value in values
        ]
    for name, inner in getattr(command, "commands", {}).items():
        lines += commands(inner, f"{words} {name}")
    return lines


def exports():
    """Each exported class's exported bases, its attributes, and its methods with parameters."""
    classes = {name: getattr(tailrace, name) for name in tailrace.__all__}
    found = {}
    for name, cls in classes.items():
        found |= {f"{name} is {base}": [] for base in classes if classes[base] in cls.__mro__[1:]}
        # Only a client makes a stream, and an error may have Exception's own constructor.
        is_made_by_users = "Stream" not in name and cls.__init__ is not Exception.__init__
        found[name] = _parameters(cls) if is_made_by_users else []
        for member, value in inspect.getmembers(cls):
            is_public = re.fullmatch(r"[a-z]\w*|__a?(enter|exit|iter|next)__", member)
            if is_public and not hasattr(Exception, member):
                is_plain_method = inspect.isfunction(value) and member[0] != "_"
                found[f"{name}.{member}"] = _parameters(value) if is_plain_method else []
    return found


def _parameters(function):
    return [
        "*, " * (each.kind is each.KEYWORD_ONLY) + str(each.replace(annotation=each.empty))
        for each in inspect.signature(function).parameters.values()
    ]

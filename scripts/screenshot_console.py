"""Takes the README's picture of the console: two real workers, a batch, and a few people chatting.

python -m scripts.screenshot_console docs/images/console.png
"""

import io
import itertools
import json
import sys
import tempfile
import threading
from pathlib import Path

from PIL import Image

from tests.support.browser import chromium
from tests.support.deployment import Deployment
from tests.support.models import SMOL, download
from tests.support.processes import RedisServer

SECONDS = 56  # Nearly fills the charts' first minute.
SYSTEM = (
    "You are a patient geography teacher who writes for readers of about twelve. Use plain words "
    "and short sentences, give one example that they could see for themselves, and say so when "
    "you are not sure."
)
TOPICS = ["rivers", "glaciers", "tides", "deltas", "water mills", "canals", "springs", "floods"]


def question(number):
    text = f"Lesson {number}: explain {TOPICS[number % len(TOPICS)]}."
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    return {"model": SMOL, "messages": messages, "max_tokens": 24 + 8 * (number % 5)}


def start_batch(client, numbers):
    url = "/v1/chat/completions"
    lines = (
        {"custom_id": str(n), "method": "POST", "url": url, "body": question(n)} for n in numbers
    )
    content = "\n".join(map(json.dumps, lines)).encode()
    file = client.files.create(file=("lessons.jsonl", content), purpose="batch")
    client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


def chat(client, done):
    for number in itertools.count(1000):
        client.chat.completions.create(**question(number))
        if done.wait(0.5):
            return


def photograph(gateway, browser):
    page = browser.new_page(viewport={"width": 1280, "height": 720}, device_scale_factor=1.5)
    page.goto(gateway.url)
    done = threading.Event()
    people = [threading.Thread(target=chat, args=(gateway.client, done)) for _ in range(2)]
    for person in people:
        person.start()
    try:
        start_batch(gateway.client, range(8))
        page.wait_for_timeout(1000 * SECONDS / 4)
        start_batch(gateway.client, range(8, 508))
        page.wait_for_timeout(1000 * SECONDS * 3 / 4)
        return page.screenshot(full_page=True)
    finally:
        done.set()
        for person in people:
            person.join()


def main(target):
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as redis,
        Deployment(Path(folder), redis.url, "main") as fleet,
        chromium() as browser,
    ):
        options = ["--max-sequences", 8, "--kv-cache-size", "64MiB"]
        gateway = fleet.gateway()
        workers = [fleet.worker(download(), *options, name=SMOL) for _ in range(2)]
        for process in (gateway, *workers):
            process.wait_ready()
        picture = Image.open(io.BytesIO(photograph(gateway, browser)))
    picture.convert("RGB").quantize(256, dither=Image.Dither.NONE).save(target, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])

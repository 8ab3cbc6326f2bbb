"""Sending images, and reading what a worker got."""

from tailrace.protocol.jobs import images_in
from tests.gateway.support import CHAT_PATH, MODEL
from tests.support.images import asking, chat_part


def received(worker):
    """The last job's messages, each as its role and its texts and images in order."""
    job = worker.jobs[-1]
    image_data = worker.image_data_by_job[job.id]
    assert set(image_data) == {image.source for image in images_in(job.task)}
    messages = []
    for message in job.task.prompts[0].messages:
        pieces, start = [], 0
        for image in message.images:
            pieces += [message.content[start : image.at], image_data[image.source]]
            start = image.at
        messages.append((message.role, *filter(None, [*pieces, message.content[start:]])))
    return messages


async def show(gateway, *images, **options):
    """The status of a chat about these images, and its error if any."""
    body = {"model": MODEL, "messages": asking(*map(chat_part, images))}
    response = await gateway.http.post(CHAT_PATH, json=body, **options)
    return response.status, (await response.json()).get("error")

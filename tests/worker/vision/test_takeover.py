"""A worker continues another's answer about an image, from the log and the image's file."""

import pytest

from tailrace.protocol.events import Tokens
from tailrace.protocol.jobs import Chat, ImageRef, Job, Message, image_hash, to_stored
from tailrace.protocol.queue.claim import Claim
from tailrace.worker.jobs.prepare import prepare
from tests.support.vision import image
from tests.worker.support import JOB_ID, Bench, task

ANSWER = 12


def test_qwen3_vl_is_taken_over_with_steps_that_end_inside_the_image(sighted):
    model, file = sighted("qwen3_vl_moe"), image(1)
    chat = Chat((Message("user", "What?", images=(ImageRef(image_hash(file), "image"),)),))
    job = Job(JOB_ID, task(chat, max_tokens=ANSWER, ignore_eos=True, logprobs=0))
    stored = to_stored(job, {image_hash(file): file})

    def finish(bench, records):
        written = Claim(JOB_ID, "token")
        for record in records:
            written.add(record)
        run = bench.open(Claim(JOB_ID, "token", bytes(written.log), image_data=stored.image_data))
        run.start()
        return bench.finish(run)[0]

    first = Bench(model.folder)
    accepted = prepare(stored.body, first.model, stored.image_data)
    whole = finish(first, [[accepted]])
    resumed = finish(Bench(model.folder, max_step_tokens=16, max_sequences=4), whole.records[:5])

    prompt, tokens, rows = model.oracle.greedy(model.oracle.render(file, "What?"), [file], ANSWER)
    assert (list(accepted.prompts[0]), resumed.tokens()) == (prompt, tokens)
    found = [score.token.logprob for event in resumed.of(Tokens) for score in event.scores]
    assert found == pytest.approx(rows[range(ANSWER), tokens].tolist(), abs=1e-3)

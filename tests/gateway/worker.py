"""A worker that plays `script` through the real queue, and that a test can hold up."""

import threading

from tailrace.protocol.events import Accepted
from tailrace.protocol.jobs import Priority, decode_image_data, decode_job
from tailrace.protocol.queue.consumer import Consumer, FreeCapacity
from tests.gateway import script
from tests.protocol.support import report


class ScriptedWorker:
    def __init__(self, redis_url, cell, *names, task="generate", shard=None):
        self.jobs = []
        self.image_data_by_job = {}  # By job id.
        self.lost = []  # The ids of jobs that were cancelled under it.
        self.takes_jobs = True
        self.hold_back = 0  # Records at the end of each job that wait until this is 0 again.
        self.script = script.records
        self._queue = Consumer(
            redis_url,
            cell,
            names=names,
            fingerprint="scripted",
            max_model_len=script.MAX_MODEL_LEN,
            lease=60,
            task=task,
            shard=shard,
        )
        self._report = report(model=names[0], max_sequences=0)
        self._remaining = {}
        self._claims = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def announce(self):
        self._queue.announce()

    def __enter__(self):
        self.announce()
        self._queue.heartbeat(64, self._report)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        self._queue.give_up()
        self._thread.join()

    @property
    def is_running_a_job(self):
        return bool(self._claims)

    def _run(self):
        while not self._stopping.wait(0.002):
            self._queue.heartbeat(64, self._report)
            if self.takes_jobs and (taken := self._queue.take()):
                self._prepare(*taken)
            self._claims += self._queue.claim([FreeCapacity(64, 10**6)] * len(Priority))
            self._step()

    def _prepare(self, claim, stored):
        self.jobs.append(job := decode_job(stored))
        self.image_data_by_job[job.id] = decode_image_data(claim.image_data)
        first, *self._remaining[job.id] = self.script(job)
        if isinstance(first[0], Accepted):
            self._queue.offer(claim, first[0])
        else:
            claim.add(first)
            self._queue.commit([claim])

    def _step(self):
        for claim in self._claims:
            remaining = self._remaining[claim.job_id]
            if len(remaining) > self.hold_back and not claim.lost:
                claim.replay()
                claim.add(remaining.pop(0))
                self._queue.commit([claim])
        self.lost += [claim.job_id for claim in self._claims if claim.lost]
        self._claims = [claim for claim in self._claims if not (claim.lost or claim.complete)]

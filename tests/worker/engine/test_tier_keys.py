"""After a restart, a sequence gets from the disk only what it would have computed itself."""

import json
import random

import pytest

from tailrace.worker.disk_cache import disk_cache
from tailrace.worker.engine.adapters import AdapterSlots
from tailrace.worker.engine.build import build_engine
from tailrace.worker.engine.tiers import TierOptions
from tailrace.worker.models.adapters import read_adapter
from tailrace.worker.models.layers.lora import AdapterLayers, LoraLimits
from tailrace.worker.models.loader import load_model
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.vision.vision import load_vision
from tests.support.adapters import save_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.vision import image, tiny_vision_checkpoint
from tests.worker.engine.support import finish, open_model
from tests.worker.engine.tiers import patient, request  # noqa: F401
from tests.worker.models.transformers.support import CONFIGS

PROMPT = random.Random(0).choices(range(200), k=52)  # Three pages, and a little.


class Worker:
    """A model, which starts anew for each request."""

    def __init__(self, folder, disk, length=192, **options):
        self.checkpoint, self.backend = open_model(folder, "reference")
        self.vision = load_vision(self.checkpoint, self.backend, 1)
        layers = AdapterLayers(LoraLimits(1, 8)) if options.pop("adapters", False) else None
        model = load_model(self.checkpoint, self.backend, length, adapters=layers)
        settings = WorkerSettings(model=str(folder), disk_cache=disk)
        self._disk = disk_cache(settings, self.checkpoint, self.backend, self.vision)
        self._options = options | {
            "max_model_len": length,
            "kv_cache_size": 2**22,
            "vision": self.vision,
            "load": lambda *_: model,
            "adapters": layers and AdapterSlots(layers),
        }

    def cached(self, prompt, images=(), **fields):
        """The tokens that the disk restores. The answer must be the one without it."""
        turns = []
        for tiers in (TierOptions(disk=self._disk), None):
            engine, _ = build_engine(self.checkpoint, self.backend, tiers=tiers, **self._options)
            media = self.vision.media(prompt, images) if images else None
            finish(engine, turn := request(prompt, 3, media=media, **fields))
            engine.flush(10)
            turns.append(turn)
        found, wanted = ([x.chosen.logprob for x in turn.controller.scores] for turn in turns)
        assert len(found) == 3
        assert found == pytest.approx(wanted, abs=1e-3)
        return turns[0].cached


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


def test_blocks_belong_to_one_adapter_and_one_api_key(llama, tmp_path):
    worker = Worker(llama, tmp_path / "cache", adapters=True)
    folders = [save_adapter(llama, tmp_path / str(seed), seed) for seed in range(2)]
    owners = [{"adapter": read_adapter(each, worker.checkpoint.weights)} for each in folders]
    owners += [{}, {"salt": "alice"}, {"salt": "bob"}]
    assert [worker.cached(PROMPT, **owner) for owner in owners] == [0] * 5
    assert [worker.cached(PROMPT, **owner) for owner in owners] == [48] * 5


def test_draft_model_goes_on_from_a_prefix_that_only_the_served_model_restored(llama, tmp_path):
    worker = Worker(llama, tmp_path, drafts=open_model(llama, "reference")[0])
    assert [worker.cached(PROMPT) for _ in range(2)] == [0, 48]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_blocks_belong_to_one_image_and_one_preprocessing(family, tmp_path):
    def cached(seed):
        images = worker.vision.check([image(seed)])
        ids = [*PROMPT[:18], worker.vision.marker_id, *PROMPT[18:]]
        return worker.cached(worker.vision.expand(ids, images)[0], images)

    folder = tiny_vision_checkpoint(tmp_path / "model", family)
    worker = Worker(folder, tmp_path / "cache")
    assert cached(1) == 0
    assert cached(2) <= 16  # The page before the image.
    assert cached(1) >= 48
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0.1] * 3}))
    worker = Worker(folder, tmp_path / "cache")
    assert cached(1) == 0


def test_blocks_belong_to_one_side_of_a_rope_switch_whatever_the_context(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "phi3", **CONFIGS["phi3"])  # It switches at 40.
    short, long = (Worker(folder, tmp_path / "cache", length) for length in (38, 192))
    assert [short.cached(PROMPT[:34]), long.cached(PROMPT[:34])] == [0, 32]
    assert [long.cached(PROMPT), long.cached(PROMPT)] == [0, 48]

"""Tiny random vision checkpoints, small images, and what transformers makes of both."""

import io
import itertools
import json
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import tiny_checkpoint

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_NORMALIZATION = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.3, 0.4]}


def image(seed=0, size=(48, 40), format="PNG"):
    """Random blots of colour."""
    blots = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return saved(Image.fromarray(blots).resize(size), format)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def tiny_vision_checkpoint(folder, family="idefics3", **preprocessor):
    """With a tokenizer of bytes and a chat template. Keywords replace preprocessor settings."""
    folder = Path(folder)
    (source := folder / "tokenizer").mkdir(parents=True)
    outer, settings = _FAMILIES.get(family[:6], _idefics)(source)
    if family.startswith("qwen3_vl"):
        outer["vision_config"] |= {"depth": 3, "deepstack_visual_indexes": [1, 0]}
    tiny_checkpoint(folder, family, tokenizer=source, outer=outer)
    settings |= _NORMALIZATION | preprocessor
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _idefics(source):
    """Up to five tiles, of nine tokens each."""
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    placeholder = _write_tokenizer(source, special + _TILE_TOKENS, "<image>")
    tower = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 26,
        "patch_size": 4,
    }
    outer = {"image_token_id": placeholder, "scale_factor": 2, "vision_config": tower}
    return outer, {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}}


def _qwen(source):
    """From 4 to 48 tokens, one for each 8x8 pixels."""
    special = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
    placeholder = _write_tokenizer(source, special, "<|vision_start|><|image_pad|><|vision_end|>")
    tower = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 4,
        "num_position_embeddings": 25,
        "out_hidden_size": 64,
    }
    settings = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 48 * 64}}
    return {"image_token_id": placeholder, "vision_config": tower}, settings


def _gemma3(source):
    """25 tokens, which is more than a page, and than the window."""
    special = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
    first = _write_tokenizer(source, special, "<start_of_image>", splits=False)
    names = "image_token_index", "boi_token_index", "eoi_token_index"
    return dict(zip(names, itertools.count(first))), {"size": {"height": 40, "width": 40}}


def _gemma4(source):
    """Up to 70 tokens, the fewest that transformers allows, one for each 8x8 pixels."""
    first = _write_tokenizer(source, ["<|image|>", "<|image>", "<image|>"], "<|image|>")
    names = "image_token_id", "boi_token_id", "eoi_token_id"
    settings = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return dict(zip(names, itertools.count(first))), settings


_FAMILIES = {"qwen3_": _qwen, "gemma3": _gemma3, "gemma4": _gemma4}


def _write_tokenizer(folder, special, written, splits=True):
    """Returns the id of the first of `special`. The template writes `written` for an image."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]  # Two newlines merge.
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splits)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*special, "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": _TEMPLATE.replace("IMAGE", written),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer.token_to_id(special[0])


class VisionOracle:
    """transformers in float32. `text` is a rendered prompt, and `images` are files' bytes."""

    def __init__(self, folder):
        import torch
        from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self._folder = Path(folder)

    def render(self, *parts):
        """The prompt for a user's message. Any part that is not a string is an image."""
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        legacy = self._folder / "chat_template.json"
        template = json.loads(legacy.read_bytes())["chat_template"] if legacy.exists() else None
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
        )

    def inputs(self, text, images):
        if not images:
            return self.tokenizer(text, return_tensors="pt")
        opened = [Image.open(io.BytesIO(data)) for data in images]
        ways = {
            "qwen3_": self._qwen_inputs,
            "gemma3": self._gemma3_inputs,
            "gemma4": self._gemma4_inputs,
        }
        return ways.get(self.model.config.model_type[:6], self._idefics_inputs)(text, opened)

    def greedy(self, text, images, count, stop=None):
        """The prompt's ids, `count` tokens or up to `stop`, and the log-probabilities at each."""
        import torch

        inputs = self.inputs(text, images)
        self.model.model.rope_deltas = None  # Qwen3.5 keeps the last prompt's.
        # Only with this cache does transformers keep its full attention causal, as in training.
        if self.model.config.model_type == "gemma4_unified":
            inputs = {**inputs, "cache_implementation": "static"}
        output = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=self.model.config.text_config.vocab_size if stop is None else stop,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = output.sequences[0, len(prompt) :].tolist()
        return prompt, tokens, torch.cat(output.logits).log_softmax(-1)

    def _idefics_inputs(self, text, images):
        from transformers import Idefics3ImageProcessorPil, Idefics3Processor

        config = self.model.config
        side = config.vision_config.image_size // config.vision_config.patch_size
        processor = Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(self._folder),
            self.tokenizer,
            image_seq_len=(side // config.scale_factor) ** 2,
        )
        return processor(text=text, images=[images], return_tensors="pt")

    def _qwen_inputs(self, text, images):
        """By hand, because Qwen's whole processor needs torchvision."""
        from transformers import Qwen2VLImageProcessorPil

        processor = Qwen2VLImageProcessorPil.from_pretrained(self._folder)
        pixels = processor(images, return_tensors="pt")
        counts = (pixels["image_grid_thw"].prod(-1) // processor.merge_size**2).tolist()
        return self._expanded(text, "<|image_pad|>", ["<|image_pad|>" * n for n in counts], pixels)

    def _gemma3_inputs(self, text, images):
        from transformers import Gemma3ImageProcessorPil, Gemma3Processor, PreTrainedTokenizerFast

        named = {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        }
        processor = Gemma3Processor(
            Gemma3ImageProcessorPil.from_pretrained(self._folder),
            PreTrainedTokenizerFast.from_pretrained(self._folder, extra_special_tokens=named),
            image_seq_length=self.model.config.mm_tokens_per_image,
        )
        return processor(text=text, images=[images], return_tensors="pt")

    def _gemma4_inputs(self, text, images):
        """By hand, as for Qwen. The unified model's patches are the other's pooled squares."""
        from transformers import Gemma4ImageProcessorPil

        processor = Gemma4ImageProcessorPil.from_pretrained(self._folder)
        if self.model.config.model_type == "gemma4_unified":
            processor.patch_size *= processor.pooling_kernel_size
            processor.pooling_kernel_size = 1
        pixels = processor(images, return_tensors="pt")
        counts = pixels.pop("num_soft_tokens_per_image")
        runs = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]
        return self._expanded(text, "<|image|>", runs, pixels)

    def _expanded(self, text, marker, runs, pixels):
        text, *rest = text.split(marker)
        for run, after in zip(runs, rest, strict=True):
            text += run + after
        inputs = self.tokenizer(text, return_tensors="pt")
        kinds = (inputs["input_ids"] == self.model.config.image_token_id).int()
        return {**inputs, **pixels, "mm_token_type_ids": kinds}

"""Checkpoints that recite fixed texts through the real engine.

A text is cut into pieces that occur nowhere else, and each becomes a token. One attention head
finds the latest piece in the context, the other the previous token, and the MLP maps those and the
current token to the next. So a marker, which has only one id, may occur many times, and a cue
anywhere in the prompt picks the text.
"""

import json
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_BITS = 15  # A token is known by the bits of its id, each 1 or -1.
_WIDTH = 64
_HEAD = 32
_THETA = 1e20
_WAVES = 5  # RoPE's frequencies that tell positions apart, over some 100,000 tokens.
# The parts of the hidden state. The first is so large that every norm is nearly the identity.
_ONE, _RANK, _LARGE = 0, 1, 1000.0
_CURRENT, _PREVIOUS, _LATEST, _NEXT = (slice(2 + _BITS * i, 2 + _BITS * (i + 1)) for i in range(4))
_INVISIBLE = bytes([*range(0x21), *range(0x7F, 0xA1), 0xAD])
_PIECE = 3  # Bytes, so that pieces split markers and characters.


def scripted_checkpoint(
    folder, scripts, *, template, eos="<|im_end|>", special=(), added=(), merges=(), context=8192
):
    """Save a Llama that recites `scripts[cue]` to a prompt that holds `cue`. Run it in float32.

    Of several cues in a prompt, the last in `scripts` counts. A script ends with `eos`, and may be
    a list of parts: if another token is forced on the model, it skips to the next part.
    `special` and `added` are tokens of the vocabulary, with and without that flag. Other text
    takes a token for each byte, unless there are `merges`: pairs from a byte-level BPE tokenizer.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    special = list(dict.fromkeys([eos, *special]))
    markers = [*special, *added]
    taken = {bytes([byte]): None for byte in range(256)}
    bytes_by_letter = {_spell(byte): byte for byte in taken}
    taken |= {b"".join(map(bytes_by_letter.get, left + right)): None for left, right in merges}
    cut = {
        cue: [_cut(part, markers, taken) for part in ([text] if isinstance(text, str) else text)]
        for cue, text in scripts.items()
    }
    ids = {token: id for id, token in enumerate([*taken, *markers, *scripts])}
    assert len(ids) <= 2**_BITS

    vocabulary = {_spell(piece): ids[piece] for piece in taken}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in [*added, *scripts]])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": eos, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    _save_model(folder, ids, eos, context, *_transitions(cut, eos))
    return folder


def _cut(text, markers, taken):
    """Markers as strings, and the rest as bytes. Only a piece of one byte may be used twice."""
    tokens = []
    longest_first = sorted(markers, key=len, reverse=True)
    for stretch in re.split(f"({'|'.join(map(re.escape, longest_first))})", text):
        if stretch in markers:
            tokens.append(stretch)
            continue
        rest = stretch.encode()
        while rest:
            sizes = [*range(_PIECE, len(rest) + 1), 2]
            piece = next((rest[:size] for size in sizes if rest[:size] not in taken), rest[:1])
            taken[piece] = None
            tokens.append(piece)
            rest = rest.removeprefix(piece)
    return tokens


def _is_unique(token):
    return isinstance(token, bytes) and len(token) > 1


def _transitions(scripts, eos):
    """Ranked cues and pieces, and the next token by (latest, previous, current). `None` is any."""
    ranked, steps = [], {}

    def lead(latest, tokens):
        for previous, current, following in zip([None, *tokens], tokens, tokens[1:], strict=False):
            if steps.setdefault((latest, None, current), following) != following:
                known = steps.setdefault((latest, previous, current), following)
                assert known == following, f"the text repeats itself after {latest!r}; vary it"
            if _is_unique(following):
                return

    for cue, parts in scripts.items():
        tokens = [*(token for part in parts for token in part), eos]
        ranked.append(cue)
        lead(cue, [None, *tokens])
        start = 0
        for part in parts:
            end = start + len(part)
            for position in range(start, end):
                if _is_unique(piece := tokens[position]):
                    ranked.append(piece)
                    lead(piece, tokens[position:])
                    lead(piece, [None, *tokens[end:]])
            start = end
    return ranked, steps


def _spell(piece):
    return "".join(chr(0x100 + _INVISIBLE.index(b) if b in _INVISIBLE else b) for b in piece)


def _save_model(folder, ids, eos, context, ranked, steps):
    import torch
    from safetensors.torch import save_file

    size, units = len(ids), -(-max(len(steps), 1) // 32) * 32
    code = ((torch.arange(size)[:, None] >> torch.arange(_BITS)) & 1) * 2.0 - 1
    embed, head = torch.zeros(2, size, _WIDTH)
    embed[:, _ONE], embed[:, _CURRENT] = _LARGE, code
    embed[[ids[token] for token in ranked], _RANK] = torch.arange(1, len(ranked) + 1) / 256
    head[:, _NEXT] = 16 * code
    head[ids[eos], _ONE] = 16 / _LARGE  # What the model says when it has nothing to say.

    query, key, value = torch.zeros(3, 2, _HEAD, _WIDTH)
    # The first head seeks the highest rank, in a channel that RoPE all but leaves alone.
    query[0, -1, _ONE], key[0, -1, _RANK] = 32 * _HEAD**0.5 / _LARGE, 256
    # In the second, a key is one position's turn ahead, so it meets the next token's query.
    turn = _THETA ** (-2 * torch.arange(_WAVES) / _HEAD)
    query[1, :_WAVES, _ONE] = 400 * _HEAD**0.5 / _LARGE
    key[1, :_WAVES, _ONE] = turn.cos() / _LARGE
    key[1, _HEAD // 2 : _HEAD // 2 + _WAVES, _ONE] = turn.sin() / _LARGE
    value[:, :_BITS, _CURRENT] = torch.eye(_BITS)
    output = torch.zeros(_WIDTH, 2, _HEAD)
    output[_LATEST, 0, :_BITS] = output[_PREVIOUS, 1, :_BITS] = torch.eye(_BITS)

    gate, up = torch.zeros(2, units, _WIDTH)
    down = torch.zeros(_WIDTH, units)
    for unit, (state, following) in enumerate(steps.items()):
        # A unit fires only if every bit agrees, and outvotes those that know fewer tokens.
        for part, token in zip((_LATEST, _PREVIOUS, _CURRENT), state, strict=True):
            if token is not None:
                gate[unit, part] = code[ids[token]]
        gate[unit, _ONE] = (1 - gate[unit].count_nonzero()) / _LARGE
        up[unit, _ONE] = 3 ** (2 - state.count(None)) / 32 / _LARGE
        down[_NEXT, unit] = code[ids[following]]

    norm = torch.full([_WIDTH], _LARGE / _WIDTH**0.5)
    layer = {
        "input_layernorm": norm,
        "post_attention_layernorm": norm,
        "self_attn.q_proj": query.flatten(0, 1),
        "self_attn.k_proj": key.flatten(0, 1),
        "self_attn.v_proj": value.flatten(0, 1),
        "self_attn.o_proj": output.flatten(1),
        "mlp.gate_proj": 32 * gate,
        "mlp.up_proj": up,
        "mlp.down_proj": down,
    }
    weights = {"model.embed_tokens": embed, "model.norm": norm, "lm_head": head}
    weights |= {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    save_file({f"{k}.weight": w.clone() for k, w in weights.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float32",
        "vocab_size": size,
        "hidden_size": _WIDTH,
        "intermediate_size": units,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": _HEAD,
        "max_position_embeddings": context,
        "rope_theta": _THETA,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": ids[eos],
    }
    (folder / "config.json").write_text(json.dumps(config))

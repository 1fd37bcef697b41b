"""A small Qwen3 with random weights and a tokenizer of its own, for runs with no download."""

import json
from collections.abc import Iterable
from pathlib import Path

import jax
import tokenizers
from flax import nnx

from stepcredit.models import weights
from stepcredit.models.architecture import Architecture
from stepcredit.models.decoder import Decoder

_STOP = "<|im_end|>"
_TEMPLATE = "{% for message in messages %}{{ message.content }}" + _STOP + "{% endfor %}"
_MAX_VOCABULARY = 4096


def create(
    folder: Path,
    texts: Iterable[str],
    *,
    layers: int,
    width: int,
    heads: int,
    rope_theta: float,
    seed: int,
) -> None:
    """Writes a Hugging Face checkpoint.

    Its tokenizer is a byte-level BPE, so it can spell anything, and the words of `texts` become
    single tokens.
    """
    if width % (2 * heads):
        raise ValueError(f"a width of {width} does not split into {heads} heads of even width")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_MAX_VOCABULARY,
        special_tokens=[_STOP],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)

    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "rope_theta": rope_theta,
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.token_to_id(_STOP),
    }
    arch = Architecture.from_hugging_face(config)
    weights.save(
        jax.jit(lambda key: Decoder(arch, nnx.Rngs(key)))(jax.random.key(seed)), config, folder
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _STOP}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(_TEMPLATE)

"""Hugging Face's `config.json`. Where it is silent, the defaults are those of transformers."""

from typing import Any

from replicasim.models._config import Config, RopeScaling
from replicasim.models._errors import ModelError

Settings = dict[str, Any]

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
# Settings that change the network, with the values that it is built for. The default is first.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "model_type": ("gpt2", "llama", "mistral", "mixtral"),
    "activation_function": (*_TANH_GELUS, "gelu"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "llama3", "linear"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "output_router_logits": (False,),
    "router_jitter_noise": (0,),
    "quantization_config": (None,),
}
_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_DEFAULTS: dict[str, Settings] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8},
}


def config_from(settings: object) -> Config:
    if not isinstance(settings, dict) or "model_type" not in settings:
        raise ModelError("it has no model_type.")
    try:
        # transformers 5 keeps all of the rotary settings in one object.
        rope = {**(settings.get("rope_scaling") or settings.get("rope_parameters") or {})}
        rope.setdefault("rope_type", rope.pop("type", "default"))
        settings = settings | rope
        for name, values in _SUPPORTED.items():
            if settings.get(name, values[0]) not in values:
                raise ModelError(
                    f"its {name} is {settings[name]!r}, which is not supported. "
                    f"It may be {' or '.join(map(repr, values))}."
                )
        end = settings.get("eos_token_id")
        ends = () if end is None else (end,) if isinstance(end, int) else tuple(end)
        return (_gpt2 if settings["model_type"] == "gpt2" else _llama)(settings, ends)
    except KeyError as missing:
        raise ModelError(f"it has no {missing.args[0]}.") from None
    except TypeError as cause:
        raise ModelError(f"a setting has the wrong type: {cause}") from None


def _gpt2(settings: Settings, end_tokens: tuple[int, ...]) -> Config:
    return Config(
        family="gpt",
        layers=settings["n_layer"],
        hidden=settings["n_embd"],
        heads=settings["n_head"],
        vocab=settings["vocab_size"],
        positions=settings.get("n_positions", 1024),
        ffn=settings.get("n_inner") or 0,
        tied=settings.get("tie_word_embeddings", True),
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        exact_gelu=settings.get("activation_function") == "gelu",
        dropout=settings.get("resid_pdrop", 0.1),
        embedding_dropout=settings.get("embd_pdrop", 0.1),
        attention_dropout=settings.get("attn_pdrop", 0.1),
        end_tokens=end_tokens,
    )


def _llama(settings: Settings, end_tokens: tuple[int, ...]) -> Config:
    kind = settings["model_type"]
    settings = _DEFAULTS[kind] | settings
    positions = settings["max_position_embeddings"]
    if kind != "llama" and settings.get("sliding_window"):
        # Up to this length the window hides nothing, and a longer sequence is refused.
        positions = min(positions, settings["sliding_window"])
    return Config(
        family="llama",
        layers=settings["num_hidden_layers"],
        hidden=settings["hidden_size"],
        heads=settings["num_attention_heads"],
        vocab=settings["vocab_size"],
        positions=positions,
        kv_heads=settings.get("num_key_value_heads") or 0,
        head_size=settings.get("head_dim") or 0,
        ffn=settings["intermediate_size"],
        experts=settings["num_local_experts"] if kind == "mixtral" else 0,
        top_k=settings.get("num_experts_per_tok", 2),
        tied=settings.get("tie_word_embeddings", False),
        norm_epsilon=settings["rms_norm_eps"],
        rope_base=settings["rope_theta"],
        rope_scaling=_rope_scaling(settings),
        attention_dropout=settings.get("attention_dropout") or 0.0,
        end_tokens=end_tokens,
    )


def _rope_scaling(settings: Settings) -> RopeScaling | None:
    if settings["rope_type"] == "linear":
        # With no original context, every frequency counts as slow.
        return RopeScaling(settings["factor"], 1.0, 2.0, 0)
    if settings["rope_type"] == "llama3":
        return RopeScaling(*(settings[name] for name in RopeScaling._fields))
    return None

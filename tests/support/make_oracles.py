"""Writes small seeded Transformers models as llama.cpp's converter does, each with Transformers' logits for IDS.

usage: make_oracles.py LLAMA_SOURCE FOLDER. It runs in a process of its own, as the converter brings its own `gguf`.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

IDS = np.random.default_rng(0).integers(3, 200, size=90)
IDS[[20, 47, 48]] = EOS = 2  # where n-grams start afresh
DRAFTED = [7, 150, 33]

SHARED = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "eos_token_id": EOS,
}
HYBRID = SHARED | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "num_experts": 8,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
DENSE = {key: value for key, value in SHARED.items() if key != "num_experts_per_tok"}
DENSE |= {"num_hidden_layers": 2, "intermediate_size": 96}
# IDS reach past the original context. Of a head's 32 frequencies, 3 are kept, 4 are blended and the rest are divided.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# The heads have their real sizes. IDS reach past the windows, the extent of the bias and the floor of the log scale.
GEMMA4 = DENSE | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 37,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}
INKLING2 = SHARED | {
    "vocab_size": 208,
    "unpadded_vocab_size": SHARED["vocab_size"],
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    "head_dim": 128,
    "swa_head_dim": 128,
    "swa_num_attention_heads": 3,
    "swa_num_key_value_heads": 1,
    "sliding_window_size": 37,
    "rel_extent": 50,
    "log_scaling_n_floor": 20,
    "qk_l2_clip_threshold": 7.0,
    "rel_l2_clip_threshold": 4.0,
    "n_layers_per_attn_res_block": 2,
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 1.0,
    "route_scale": 2.0,
    "final_logit_softcapping": 3.0,
}
MLA = {key: value for key, value in SHARED.items() if key not in ("head_dim", "num_key_value_heads")} | {
    "num_hidden_layers": 3,
    "num_key_value_heads": SHARED["num_attention_heads"],
    "first_k_dense_replace": 1,
    "intermediate_size": 96,
    "q_lora_rank": 96,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "n_routed_experts": 12,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 1280,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 32}
LOOP = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 16, "is_varloop": False}
MODELS = {
    "gemma4": (
        "Gemma4",
        GEMMA4 | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4-dense": ("Gemma4", GEMMA4 | {"attention_k_eq_v": False, "num_global_key_value_heads": None}),
    "inkling2": ("Inkling2", INKLING2),
    "inkling2_loop": (
        "Inkling2Loop",
        INKLING2 | {"num_hidden_layers": 8, "layer_types": ["hybrid_sliding", "hybrid"] * 4, "loop_config": LOOP},
    ),
    "llama": ("Llama", DENSE),
    "llama3": ("Llama", DENSE | {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-biases": ("Llama", DENSE | {"attention_bias": True, "mlp_bias": True}),
    "mixtral": ("Mixtral", SHARED | {"num_hidden_layers": 2, "num_local_experts": 8, "intermediate_size": 32}),
    "qwen3moe": (
        "Qwen3Moe",
        SHARED | {"num_hidden_layers": 2, "num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gpt-oss": (
        "GptOss",
        SHARED | {"num_hidden_layers": 2, "num_local_experts": 8, "intermediate_size": 32, "sliding_window": 37},
    ),
    "qwen3": ("Qwen3", DENSE | {"tie_word_embeddings": True}),
    "qwen35": (
        "Qwen3_5",
        {key: value for key, value in HYBRID.items() if not re.search("expert|moe", key)} | {"intermediate_size": 96},
    ),
    "qwen3next": ("Qwen3Next", HYBRID | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25}}),
    "glm4moe": (
        "Glm4Moe",
        SHARED
        | {"num_hidden_layers": 3, "intermediate_size": 96, "attention_bias": True, "use_qk_norm": True}
        | {"n_routed_experts": 12, "moe_intermediate_size": 32, "n_shared_experts": 2, "num_experts_per_tok": 3}
        | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5},
    ),
    "deepseek-v2": (
        "DeepseekV2",
        MLA
        | {"q_lora_rank": None, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "topk_method": "group_limited_greedy"}
        | {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v3": (
        "DeepseekV3",
        MLA | {"scoring_func": "sigmoid", "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm-flash": ("Glm4MoeLite", MLA | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}),
    "minimax-m2": (
        "MiniMaxM2",
        SHARED
        | {
            "num_hidden_layers": 2,
            "num_local_experts": 8,
            "intermediate_size": 32,
            "rotary_dim": 32,
            "bos_token_id": 1,
        },
    ),
    "qwen35moe": ("Qwen3_5Moe", HYBRID),
    "qwen4exp": (
        "Qwen4Exp",
        HYBRID
        | {"hc_lowrank": 32, "output_gate_type": "sigmoid"}
        | {
            "ple_layer_ids": [2],
            "heads_per_ngram": 2,
            "ple_embed_dim": 128,
            "ngram_vocab_size_base": 50,
            "split_ngram_parts": 2,
        }
        | {
            "indexer_n_heads": 8,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 32,
            "indexer_budget": 40,
            "indexer_compress_ratio": 4,
        },
    ),
}


def seeded_model(family, options, seed=0):
    """Every parameter is redrawn, large enough that one which is forgotten shows in the logits."""
    import torch
    import transformers

    torch.manual_seed(seed)
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**json.loads(json.dumps(options)))).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4, 0)  # heads that remember for long, and heads that forget
        elif family == "Gemma4" and name.endswith("q_norm.weight"):
            parameter.normal_(1, 0.3).div_(len(parameter) ** 0.5)  # its scores have no other scale
        elif family.startswith("Inkling") and name.endswith((".query", "norm.scale")):
            parameter.add_(torch.randn_like(parameter), alpha=0.5 if name.endswith("query") else 0.3)
        elif family.startswith("Inkling") and re.search("(forget|message)_gate_proj|experts.down", name):
            # At the usual size, 16 visits magnify the float16 rounding of the KV cache beyond the tests' bounds.
            parameter.normal_(0, 0.15 * parameter.shape[-1] ** -0.5)
        elif parameter.ndim == 1 or name.endswith("_bias"):
            parameter.add_(torch.randn_like(parameter), alpha=2 if name.endswith("sinks") else 0.3)
        else:
            inputs = parameter.shape[-2 if family == "GptOss" and parameter.ndim == 3 else -1]
            # A tied embedding is scaled as the head that it also is, or each token would only predict itself.
            is_table = "embed" in name and not options.get("tie_word_embeddings")
            parameter.normal_(0, 1 if is_table else inputs**-0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def add_drafting_block(model, options, checkpoint):
    """Transformers has no MTP head, so one is put together from its modules, as llama.cpp describes it.

    Returns its logits after each of IDS, and after each of DRAFTED when it has been fed its own state for the last.
    """
    import torch

    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
    block, hidden = seeded_model("Qwen4Exp", options | one_layer, seed=1), options["hidden_size"]
    own = {f"fc_{name}": torch.randn(hidden, hidden) / hidden**0.5 for name in ("embedding", "hidden")}
    own |= {"pre_fc_norm_embedding": 0.3 * torch.randn(hidden), "pre_fc_norm_hidden": 0.3 * torch.randn(4 * hidden)}

    def run(network, ids):
        """Its last output, and the state that was read from."""
        kept = []
        with network.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: kept.append(given[0])):
            return network.model(torch.tensor(ids)[None]).last_hidden_state[0], kept[0][0]

    def projected(x, name):
        normalised = torch.nn.functional.rms_norm(x.view(len(x), -1, hidden), [hidden], eps=1e-6)
        return normalised * (1 + own[f"pre_fc_norm_{name}"].view(-1, hidden)) @ own[f"fc_{name}"].T

    before = torch.cat([torch.zeros(1, 4 * hidden), run(model, IDS)[1][:-1]])
    for count in range(len(DRAFTED) + 1):
        ids = [*IDS, *DRAFTED[:count]]
        first = projected(model.model.embed_tokens(torch.tensor(ids)), "embedding") + projected(before, "hidden")
        with block.model.layers[0].register_forward_pre_hook(lambda *_, state=first: state.flatten(1)[None]):
            output, state = run(block, ids)
        before = torch.cat([before, state[-1:]])

    save_drafting_block(block, own, checkpoint)
    return model.lm_head(output).numpy()


def add_qwen35_drafting_block(model, family, options, checkpoint):
    """Does likewise for Qwen3.5, whose head reads the model's output after its last norm."""
    import torch

    block = seeded_model(family, options | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, seed=1)
    hidden = options["hidden_size"]
    own = {"fc": torch.randn(hidden, 2 * hidden) / hidden**0.5}
    own |= {f"pre_fc_norm_{name}": 0.3 * torch.randn(hidden) for name in ("embedding", "hidden")}

    def normed(x, name):
        return torch.nn.functional.rms_norm(x, [hidden], eps=1e-6) * (1 + own[f"pre_fc_norm_{name}"])

    before = torch.cat([torch.zeros(1, hidden), model.model(torch.tensor(IDS)[None]).last_hidden_state[0, :-1]])
    for count in range(len(DRAFTED) + 1):
        embedded = model.model.embed_tokens(torch.tensor([*IDS, *DRAFTED[:count]]))
        paired = torch.cat([normed(embedded, "embedding"), normed(before, "hidden")], dim=1)
        output = block.model(inputs_embeds=(paired @ own["fc"].T)[None]).last_hidden_state[0]
        before = torch.cat([before, output[-1:]])

    save_drafting_block(block, own, checkpoint)
    return model.lm_head(output).numpy()


def save_drafting_block(block, own, checkpoint):
    """Adds a one-layer model, and the head's `own` weights, to the checkpoint."""
    from safetensors.torch import load_file, save_file

    block.save_pretrained(checkpoint / "block")
    saved = load_file(checkpoint / "block" / "model.safetensors")
    tensors = {f"mtp.{name}.weight": weight for name, weight in own.items()}
    names = [name for name in saved if "embed_tokens" not in name and "lm_head" not in name]
    tensors |= {re.sub(r"^model\.(language_model\.)?", "mtp.", name): saved[name] for name in names}
    save_file(load_file(checkpoint / "model.safetensors") | tensors, checkpoint / "with_block.safetensors")
    (checkpoint / "with_block.safetensors").replace(checkpoint / "model.safetensors")
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))


def set_no_vocabulary(conversion):
    conversion._set_vocab_none()
    conversion.gguf_writer.add_vocab_size(SHARED["vocab_size"])


def set_decimal_vocabulary(conversion):
    """Each token's text is its id, so a test can read the ids that `generate` chose. No token ends the text."""
    writer, ids = conversion.gguf_writer, range(SHARED["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([str(token) for token in ids])
    writer.add_token_merges([f"{token // 10} {token % 10}" for token in ids[10:]])
    writer.add_chat_template("{{ messages[-1].content }}")


def convert(checkpoint, path, kind, drafts=False, head_only=False, **options):
    import gguf
    from conversion import get_model_class

    converter = get_model_class(json.loads((checkpoint / "config.json").read_text())["architectures"][0])
    converter.set_vocab = set_decimal_vocabulary if converter.model_arch == gguf.MODEL_ARCH.LLAMA else set_no_vocabulary
    if converter.model_arch in (gguf.MODEL_ARCH.INKLING2, gguf.MODEL_ARCH.INKLING2_LOOP):
        converter.set_vocab = set_decimal_vocabulary  # llama.cpp wants as many tokens as the head has rows
    if converter.model_arch == gguf.MODEL_ARCH.GEMMA4:  # its converter counts the tokens in this file
        vocabulary = {str(token): token for token in range(SHARED["vocab_size"])}
        (checkpoint / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
    converter.no_mtp = not drafts
    converter.mtp_only = head_only
    conversion = converter(checkpoint, gguf.LlamaFileType[kind], path, eager=True, **options)
    if drafts:  # by the names that the converter knows, or llama.cpp would not take the file
        conversion.hparams["layer_types"] = HYBRID["layer_types"]
    conversion.write()


def main(llama, folder):
    import deepseek4_oracle
    import torch

    sys.path[:0] = [str(llama), str(llama / "gguf-py")]
    for name, (family, options) in MODELS.items():
        model = seeded_model(family, options)
        np.savez(folder / f"{name}.npz", ids=IDS, logits=model(torch.tensor(IDS)[None]).logits[0].numpy())
        with tempfile.TemporaryDirectory() as temporary:
            model.save_pretrained(checkpoint := Path(temporary))
            convert(checkpoint, folder / f"{name}-F32.gguf", "ALL_F32")
            convert(checkpoint, folder / f"{name}-Q8_0.gguf", "MOSTLY_Q8_0")

    family, options = MODELS["qwen4exp"]
    options = options | {"ple_embed_dim": options["hidden_size"]}  # as llama.cpp needs, to be compared with it
    with tempfile.TemporaryDirectory() as temporary:
        (model := seeded_model(family, options)).save_pretrained(checkpoint := Path(temporary))
        np.savez(folder / "mtp.npz", ids=[*IDS, *DRAFTED], logits=add_drafting_block(model, options, checkpoint))
        convert(checkpoint, folder / "mtp-F32.gguf", "ALL_F32", drafts=True)
        # The same model as three files.
        (apart := folder / "apart").mkdir(exist_ok=True)
        convert(checkpoint, apart / "mtp-Tiny-F32.gguf", "ALL_F32", drafts=True, head_only=True)
        convert(checkpoint, apart / "no-ple-Tiny-F32.gguf", "ALL_F32", no_ple=True)
        convert(checkpoint, apart / "ple-Tiny-F32.gguf", "ALL_F32", ple_only=True)

    for name in "qwen35", "qwen35moe":
        with tempfile.TemporaryDirectory() as temporary:
            (model := seeded_model(*MODELS[name])).save_pretrained(checkpoint := Path(temporary))
            logits = add_qwen35_drafting_block(model, *MODELS[name], checkpoint)
            np.savez(folder / f"{name}-mtp.npz", ids=[*IDS, *DRAFTED], logits=logits)
            convert(checkpoint, folder / f"{name}-mtp-F32.gguf", "ALL_F32", drafts=True)
            convert(checkpoint, folder / f"{name}-head.gguf", "ALL_F32", drafts=True, head_only=True)

    deepseek4_oracle.write_files(folder, convert)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

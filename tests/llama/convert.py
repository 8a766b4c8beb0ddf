"""Downloads a SmolLM2 model and writes it as GGUF, quantised to Q8_0: `python tests/llama/convert.py OUT.gguf`.

llama.cpp's own converter needs PyTorch, which is several times larger than all the rest of this suite.
"""

import argparse
import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (registers the BF16 data type of the weights with NumPy)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_json(model, filename):
    return json.loads(Path(hf_hub_download(model, filename)).read_bytes())


def add_hyperparameters(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, model, config):
    tokenizer = fetch_json(model, "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    token_types = [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(fetch_json(model, "tokenizer_config.json")["chat_template"])


def add_weights(writer, model, config):
    """Writes no output matrix: llama.cpp then uses the embedding matrix, as SmolLM2 does."""
    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(hf_hub_download(model, "model.safetensors")).items():
        weights = tensor.astype(np.float32)
        if head_count := rotary_head_counts.get(name.split(".")[-2]):
            # Transformers pairs each row of a head with the row half a head away. llama.cpp pairs adjacent rows.
            weights = weights.reshape(head_count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        precision = gguf.GGMLQuantizationType.F32 if weights.ndim == 1 else gguf.GGMLQuantizationType.Q8_0
        gguf_name = tensor_names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, gguf.quantize(weights, precision), raw_dtype=precision)


def convert_model(model, output_path):
    config = fetch_json(model, "config.json")
    writer = gguf.GGUFWriter(output_path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, model, config)
    add_weights(writer, model, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Converts a SmolLM2 model to GGUF.")
    parser.add_argument("output_path")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the model's name on Hugging Face")
    arguments = parser.parse_args()
    convert_model(arguments.model, arguments.output_path)

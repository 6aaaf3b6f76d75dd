"""This script converts a Llama checkpoint with a byte-level BPE vocabulary to F16, by llama.cpp's converter.

usage: convert_llama.py LLAMA_SOURCE CHECKPOINT OUTPUT. It runs apart, as the converter brings its own `gguf`.
"""

import sys
from pathlib import Path
from unittest import mock


def main(llama, checkpoint, output):
    sys.path[:0] = [str(llama), str(llama / "gguf-py")]
    import gguf
    from conversion import get_model_class

    converter = get_model_class("LlamaForCausalLM")
    # It imports sentencepiece, which we do not install, before it finds that there is no tokenizer.model.
    with mock.patch.object(converter, "_set_vocab_sentencepiece", side_effect=FileNotFoundError):
        converter(checkpoint, gguf.LlamaFileType.MOSTLY_F16, output).write()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

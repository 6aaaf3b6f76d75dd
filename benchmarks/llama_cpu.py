"""llama.cpp on the CPU, through llama_cpu.cpp."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from llama_build import LlamaBuild
from numpy.typing import NDArray

VARIANTS = {"llama.cpp, flash attention": True, "llama.cpp, plain attention": False}


class LlamaCpu:
    def __init__(self, build: LlamaBuild, model: Path, threads: int) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._command = [str(build.compile("llama_cpu.cpp", Path(self._folder.name))), str(model), str(threads)]

    def _run(self, ids: Sequence[int], flash_attention: bool, *task: str) -> bytes:
        command = [*self._command, str(int(flash_attention)), *task]
        return subprocess.check_output(command, input=" ".join(map(str, ids)).encode())

    def logits(self, ids: Sequence[int], flash_attention: bool) -> NDArray[np.float32]:
        return np.frombuffer(self._run(ids, flash_attention, "logits"), np.float32).reshape(len(ids), -1)

    def seconds(self, ids: Sequence[int], prompt: int, flash_attention: bool) -> tuple[float, float]:
        """Times the prefill of the first `prompt` ids, and the decoding of the rest."""
        prompting, decoding = map(float, self._run(ids, flash_attention, "time", str(prompt)).split())
        return prompting, decoding

"""Each engine behind one interface, with the fastest settings that we found for it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import ctranslate2
import numpy as np
import openvino
import openvino_genai
import torch
import transformers

Logits: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]
BATCH = 32


@dataclass(frozen=True)
class Setup:
    model: str
    threads: int
    work: Path
    executables: dict[str, str]
    cleanup: contextlib.ExitStack

    @property
    def files(self) -> Path:
        return self.work / "models" / self.model.split("/")[-1]

    def start(self, command: list[Any], **options: Any) -> subprocess.Popen[str]:
        process = self.cleanup.enter_context(subprocess.Popen([str(word) for word in command], text=True, **options))
        self.cleanup.callback(process.terminate)
        return process


@dataclass(frozen=True)
class Job:
    """Every prompt gets exactly `new` tokens: end-of-text is banned."""

    prompts: list[str]
    new: int
    seed: int
    temperature: float = 0.7
    top_p: float = 0.9


class Engine:
    def generate(self, job: Job) -> int:
        """Runs the job, text decoding included, and returns the number of new tokens."""
        raise NotImplementedError

    def logits(self, ids: list[int]) -> Logits | None:
        return None


class Ours(Engine):
    def __init__(self, setup: Setup, kind: str, draft: str = "auto") -> None:
        command = [setup.executables["worker"], setup.model, setup.threads, kind]
        environment = os.environ | {"RAYON_NUM_THREADS": str(setup.threads)}
        self.worker = setup.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.kind, self.draft = kind, draft

    def ask(self, work: dict[str, Any]) -> int:
        assert self.worker.stdout
        print(json.dumps(work), file=self.worker.stdin, flush=True)
        return int(self.worker.stdout.readline())

    def generate(self, job: Job) -> int:
        settings = {"max_new_tokens": job.new, "min_new_tokens": job.new, "seed": job.seed, "draft": self.draft}
        settings |= {"temperature": job.temperature, "top_p": job.top_p}
        return self.ask({"generate": {"prompts": job.prompts, "settings": settings}})

    def logits(self, ids: list[int]) -> Logits | None:
        if self.kind == "candle":
            return None
        with tempfile.NamedTemporaryFile() as file:
            self.ask({"logits": {"ids": ids, "path": file.name}})
            return np.fromfile(file.name, np.float32).reshape(len(ids), -1)


class Transformers(Engine):
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(setup.files / "hf").eval()
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(setup.files / "hf")
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def batches(self, texts: list[str], side: str) -> list[Any]:
        """Texts of like length go together, so that there is little padding."""
        texts = sorted(texts, key=len)
        options = {"return_tensors": "pt", "padding": True, "padding_side": side}
        return [self.tokenizer(texts[at : at + BATCH], **options) for at in range(0, len(texts), BATCH)]

    @torch.inference_mode()
    def generate(self, job: Job) -> int:
        torch.manual_seed(job.seed)
        options: dict[str, Any] = {"max_new_tokens": job.new, "min_new_tokens": job.new}
        if job.temperature > 0:
            options |= {"do_sample": True, "temperature": job.temperature, "top_p": job.top_p, "top_k": 0}
        tokens = 0
        for batch in self.batches(job.prompts, "left"):
            output = self.model.generate(**batch, **options, pad_token_id=self.tokenizer.eos_token_id)
            new = output[:, batch.input_ids.shape[1] :]
            self.tokenizer.batch_decode(new)
            tokens += new.numel()
        return tokens

    @torch.inference_mode()
    def logits(self, ids: list[int]) -> Logits:
        return np.asarray(self.model(torch.tensor([ids]), use_cache=False).logits[0])

    @torch.inference_mode()
    def score(self, texts: list[str], batched: bool) -> None:
        batches = self.batches(texts, "right") if batched else [self.batches([text], "right")[0] for text in texts]
        for batch in batches:
            logits = self.model(**batch, use_cache=False).logits[:, :-1]
            chosen = logits.gather(-1, batch.input_ids[:, 1:, None])[..., 0] - logits.logsumexp(-1)
            (chosen * batch.attention_mask[:, 1:]).sum(-1).tolist()


class CTranslate2(Engine):
    def __init__(self, setup: Setup, compute_type: str) -> None:
        path = str(setup.files / "ct2")
        self.generator = ctranslate2.Generator(path, compute_type=compute_type, intra_threads=setup.threads)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(setup.files / "hf")

    def generate(self, job: Job) -> int:
        ctranslate2.set_random_seed(job.seed)
        options: dict[str, Any] = {"max_length": job.new, "min_length": job.new, "max_batch_size": BATCH}
        if job.temperature > 0:
            options |= {"sampling_temperature": job.temperature, "sampling_topp": job.top_p, "sampling_topk": 0}
        prompts = [self.tokenizer.tokenize(prompt) for prompt in job.prompts]
        results = self.generator.generate_batch(prompts, include_prompt_in_result=False, **options)
        self.tokenizer.batch_decode([result.sequences_ids[0] for result in results])
        return sum(len(result.sequences_ids[0]) for result in results)

    def logits(self, ids: list[int]) -> Logits:
        return np.array(self.generator.forward_batch([ids]))[0]


class OpenVino(Engine):
    def __init__(self, setup: Setup, weights: str, f32_arithmetic: bool, paged: bool) -> None:
        self.folder = setup.files / f"openvino-{weights}"
        self.properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": setup.threads}
        if f32_arithmetic:
            self.properties["INFERENCE_PRECISION_HINT"] = "f32"
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = 1024
        attention = {"scheduler_config": scheduler} if paged else {"ATTENTION_BACKEND": "SDPA"}
        self.pipeline = openvino_genai.LLMPipeline(self.folder, "CPU", **self.properties, **attention)

    def generate(self, job: Job) -> int:
        options: dict[str, Any] = {"max_new_tokens": job.new, "ignore_eos": True, "apply_chat_template": False}
        if job.temperature > 0:
            options |= {"do_sample": True, "temperature": job.temperature, "top_p": job.top_p, "rng_seed": job.seed}
        return len(self.pipeline.generate(job.prompts, **options).texts) * job.new

    def logits(self, ids: list[int]) -> Logits:
        model = openvino.Core().compile_model(self.folder / "openvino_model.xml", "CPU", self.properties)
        row = np.array([ids])
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(len(ids))[None]}
        return np.array(model.create_infer_request().infer(inputs | {"beam_idx": np.zeros(1, np.int32)})[0][0])


class Server(Engine):
    """A server on loopback, with a client for each of up to 32 prompts."""

    def __init__(self, setup: Setup, command: list[Any], extra: dict[str, Any]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.extra = f"http://127.0.0.1:{port}", extra
        server = setup.start([*command, "--port", port], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while server.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return
            time.sleep(0.1)
        raise RuntimeError(f"{command[0]} did not start")

    def generate(self, job: Job) -> int:
        def complete(index: int) -> int:
            body = {"prompt": job.prompts[index], "max_tokens": job.new, "seed": job.seed + index}
            body |= {"temperature": job.temperature, "top_p": job.top_p} | self.extra
            headers = {"content-type": "application/json"}
            request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request) as response:
                return int(json.load(response)["usage"]["completion_tokens"])

        with ThreadPoolExecutor(BATCH) as clients:
            return sum(clients.map(complete, range(len(job.prompts))))


def our_server(setup: Setup) -> Server:
    command = [setup.executables["generate"], "serve", "--model", setup.model, "--threads", setup.threads]
    return Server(setup, command, {"min_new_tokens": 1024})


def llama_options(setup: Setup, weights: str, flash: str = "on") -> list[Any]:
    sampling = ["--top-k", 0, "--min-p", 0, "--samplers", "temperature;top_p", "--ignore-eos"]
    return ["--model", setup.files / f"{weights}.gguf", "--threads", setup.threads, "--flash-attn", flash, *sampling]


class LlamaCpp(Server):
    def __init__(self, setup: Setup, weights: str, slots: int, flash: str = "on") -> None:
        command = [setup.work / "llama/bin/llama-server", *llama_options(setup, weights, flash)]
        command += ["--parallel", slots, "--ctx-size", 1024 * slots, "--cache-ram", 0]
        super().__init__(setup, command, {"cache_prompt": False, "ignore_eos": True})
        self.setup, self.weights = setup, weights

    def logits(self, ids: list[int]) -> Logits:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self.setup.work / "llama/bin")
        sys.path.append(str(next(self.setup.work.glob("llama_cpp_python-*/"))))
        import llama_cpp

        path = str(self.setup.files / f"{self.weights}.gguf")
        model = llama_cpp.Llama(path, n_ctx=1024, logits_all=True, flash_attn=True, verbose=False)
        model.eval(ids)
        return np.array(model.scores[: len(ids)])

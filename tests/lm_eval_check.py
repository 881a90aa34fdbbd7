"""Runs lm-evaluation-harness through a running server and through transformers, and compares.

pip install 'lm-eval[api,hf]' && generate serve & python tests/lm_eval_check.py http://127.0.0.1:8080
"""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

import lm_eval

MODEL = "openai-community/gpt2"

# The task: pick the true second half of a sentence from four.
prose = (Path(__file__).parent / "fixtures/prose.txt").read_text()
sentences = [words for words in map(str.split, re.split(r"(?<=[.?])\s+", prose)) if len(words) > 8]
halves = [(" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :][:4])) for words in sentences]
chance, questions = random.Random(0), []
for start, end in halves:
    choices = chance.sample([end, *chance.sample([other for _, other in halves if other != end], 3)], 4)
    questions.append({"start": start, "choices": choices, "answer": choices.index(end)})

with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
    json.dump(questions, file)
    file.flush()
    task = {"task": "endings", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "start", "doc_to_choice": "choices", "doc_to_target": "answer"}
    back_ends = {
        "hf": f"pretrained={MODEL},dtype=float32",
        "local-completions": f"model={MODEL},base_url={sys.argv[1]}/v1/completions",
    }
    runs = [
        lm_eval.simple_evaluate(*back_end, [dict(task)], batch_size=8, device="cpu") for back_end in back_ends.items()
    ]

accuracies = [run["results"]["endings"]["acc,none"] for run in runs]
answers = [[answer for sample in run["samples"]["endings"] for answer in sample["filtered_resps"]] for run in runs]
gap = max(abs(theirs[0] - ours[0]) for theirs, ours in zip(*answers, strict=True))
print(f"{len(questions)} questions, accuracies {accuracies}, largest gap in log-likelihood {gap:.4f}")
assert accuracies[0] == accuracies[1] and gap < 0.02
assert [greedy for _, greedy in answers[0]] == [greedy for _, greedy in answers[1]]

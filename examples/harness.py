"""Scores the steering from steer.py on a small local task of lm-evaluation-harness (pip install lm-eval)."""

import lm_eval
from datasets import Dataset
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import disco_kernels as dk

steering = dk.Steering.load("optimism.safetensors")
model = AutoModelForCausalLM.from_pretrained(steering.model_name, dtype="float32")
harness = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(steering.model_name), batch_size=4)

openings = [
    "The news was",
    "Our holiday was",
    "The weather was",
    "His health is",
    "The traffic was",
    "The damage looks",
]
documents = Dataset.from_list([{"text": opening, "choices": ["wonderful", "terrible"]} for opening in openings])
task = {
    "task": "optimism",
    "custom_dataset": lambda **_: {"test": documents},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}
for strength in (-0.6, 0.0, 0.6):
    with dk.steer(model, steering, v=strength):
        found = lm_eval.simple_evaluate(harness, tasks=[dict(task)], task_manager=TaskManager(include_defaults=False))
    print(f"v={strength:+}: {found['results']['optimism']['acc,none']:.2f}")

"""Bakes the steering from steer.py into a checkpoint, and runs that with Transformers alone."""

from transformers import pipeline

import disco_kernels as dk

steering = dk.Steering.load("optimism.safetensors")
dk.export(steering.model_name, steering, "optimistic-model")

generator = pipeline("text-generation", "optimistic-model", dtype="float32")
print(repr(generator("The coming year will be", max_new_tokens=16, do_sample=False)[0]["generated_text"]))

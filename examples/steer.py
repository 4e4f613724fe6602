"""Estimates a steering from two pairs, and generates at three strengths in one batch."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import disco_kernels as dk

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
pairs = [
    dk.Pair("How will my exam go?", "You will do wonderfully.", "You will do terribly."),
    dk.Pair("How was the trip?", "It was a delight.", "It was a disaster."),
]
steering = dk.estimate(model, tokenizer, pairs)
steering.at(v=0.3).save("optimism.safetensors")

strengths = [-0.3, 0.0, 0.3]
inputs = tokenizer(["The coming year will be"] * 3, return_tensors="pt")
with dk.steer(model, steering, v=strengths):
    texts = tokenizer.batch_decode(dk.generate(model, **inputs, max_new_tokens=16))
for strength, text in zip(strengths, texts, strict=True):
    print(f"v={strength:+}: {text!r}")

"""Shows what the steering from steer.py does, layer by layer, and writes a heat map."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import disco_kernels as dk

steering = dk.Steering.load("optimism.safetensors")
model = AutoModelForCausalLM.from_pretrained(steering.model_name, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(steering.model_name)

both = dk.LogitLens(model).compare(tokenizer("The coming year will be")["input_ids"], steering)
for layer in range(0, len(both.divergence), 5):
    before, after = (tokenizer.decode(each.top_tokens[layer, 0, -1, 0]) for each in (both.unsteered, both.steered))
    print(f"layer {layer}: {before!r} -> {after!r}, KL {both.divergence[layer, 0, -1]:.3f}")
dk.lens_page(tokenizer, both).save("lens.html")

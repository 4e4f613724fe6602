"""What the compiled kernels show, with no GPU. ``DISCO_COMPILE_ALL=1`` compiles every launch for every card."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.kernels.tile_cases import CARDS

EVERYTHING = "^(?!planted|lengths)"
# sm_89 and sm_120 have the tiles of sm_86, and sm_100 mostly those of sm_90.
SAMPLES = {
    89: "qkv llama 100|prefill scoring gemma",
    100: "qkv gemma (100|4096)|prefill (dense llama|paged gemma|short llama)|decode graphed gemma|summary scoring",
    120: "qkv llama 100|prefill padded gemma|decode graphed llama|summary scoring",
}
TENSOR_MEMORY = 512


def compiled(capability, pattern):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", str(capability), pattern]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    return [json.loads(line) for line in printed.splitlines()]


def faults(kernel, card):
    found = {"too large": kernel["shared_memory"] > card.shared_memory or kernel["tensor_memory"] > TENSOR_MEMORY}
    if kernel["load"]:  # a real model's shape
        found |= {
            "no product loop": not kernel["loops"],
            "synchronous loads": kernel["load"] not in kernel["loads"],
            "spills": kernel["spills"],
            "serialised wgmma": kernel["serialised"],
            "stores to shared memory": kernel["name"].startswith(("prefill", "planted")) and kernel["shared_stores"],
        }
    return {fault for fault, present in found.items() if present}


def check(capability, pattern):
    kernels = compiled(capability, EVERYTHING if os.environ.get("DISCO_COMPILE_ALL") else pattern)
    assert sum(bool(kernel["load"]) for kernel in kernels) >= 2
    assert not [(found, kernel) for kernel in kernels if (found := faults(kernel, CARDS[capability]))]


@pytest.mark.parametrize("capability", CARDS)
def test_every_configuration_fits_its_card_and_has_clean_loops(capability):
    check(capability, SAMPLES.get(capability, EVERYTHING))


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_a_sample_of_launches(capability):
    """Quick enough to repeat on the oldest Triton."""
    check(capability, "qkv llama 100|prefill scoring gemma|decode graphed llama|summary scoring llama")


@pytest.mark.parametrize(
    ("capability", "expected"), [(80, {"stores to shared memory"}), (90, {"spills", "serialised wgmma"})]
)
def test_the_checks_catch_a_bad_tile(capability, expected):
    (kernel,) = compiled(capability, "planted")
    assert expected <= faults(kernel, CARDS[capability])


def test_lengths_do_not_cause_compilations():
    counts = collections.Counter(kernel["name"] for kernel in compiled(90, "lengths"))
    # One for each tile; and for the projection, one more where a stride becomes 0.
    assert 0 < counts["lengths qkv"] <= 5 and 0 < counts["lengths attention"] <= 2

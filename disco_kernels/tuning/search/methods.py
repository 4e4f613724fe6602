"""The steering methods that the paper compares, by the spaces that they steer."""

from collections.abc import Sequence

# In the order of the paper's table 1.
METHODS = {
    "caa": ("residual",), "iti": ("head_out",), "post-attn": ("post_attn",), "mlp-in": ("mlp_in",),
    "mlp-out": ("mlp_out",), "comm": ("attn_in",), "attn-out": ("attn_out",),
    "disco-q": ("q",), "disco-v": ("v",), "disco-qv": ("q", "v"), "keys": ("k",),
}  # fmt: skip
PAPER_METHODS = tuple(method for method in METHODS if method != "keys")


def spaces_of(methods: Sequence[str]) -> list[str]:
    for method in methods:
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}; the methods are {', '.join(METHODS)}")
    return list(dict.fromkeys(space for method in methods for space in METHODS[method]))

"""For each GPU launcher: a small input like a given call's, the right answer, and what runs if it fails."""

from . import attention, layer, qkv, vocabulary

KERNELS = (*qkv.KERNELS, *attention.KERNELS, *layer.KERNELS, *vocabulary.KERNELS)

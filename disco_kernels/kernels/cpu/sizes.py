"""Sizes that the kernels and their launchers must agree on. None depends on the processor."""

VECTOR = 16  # float32 lanes in the widest vector register
PANEL = 48  # rows of activations that are multiplied together; a multiple of every processor's tile
BLOCK_N = 64  # weight rows whose products with a panel are gathered before they are stored
MAX_HEAD_DIM = 256
MAX_WIDTH = 2**16  # a row of float32 values must fit in scratch
MAX_KEYS = 2**24  # of one sequence; their positions are compared as float32
SCRATCH_BYTES = 2**18  # for each thread
COUNTER_WORDS = 8  # a counter that threads contend for has a cache line to itself

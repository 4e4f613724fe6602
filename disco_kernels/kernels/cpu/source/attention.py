"""Attention with an online softmax, for prefill and decoding alike.

Each lane is one query of one head in a KV head's group, so the softmax never has to look across lanes. Keys and values
are copied to scratch a block at a time, which serves any page size and leaves out those that are masked.
"""

import math

from ..sizes import MAX_HEAD_DIM, PANEL
from .simd import (
    LANES,
    advance,
    exp,
    function,
    get,
    get_one,
    load,
    load_flag,
    load_index,
    pair,
    prefetch,
    put,
    put_one,
    store,
    store_index,
    tanh,
    vector,
    where_less,
)  # fmt: skip
from .tile import TILE_LANES, copy_words, is_paired, lanes_for, multiply, turn

BLOCK_KEYS = 64
# Where things lie in scratch, in bytes.
_QUERIES = 0  # [words, lanes]
_SUMS = _QUERIES + 4 * MAX_HEAD_DIM * PANEL  # [head_dim, lanes]
_COPIES = _SUMS + 4 * MAX_HEAD_DIM * PANEL  # a block's keys, then its values
_SCORES = _COPIES + 4 * MAX_HEAD_DIM * BLOCK_KEYS  # [keys, lanes]
_LOWS = _SCORES + 4 * BLOCK_KEYS * PANEL  # each lane's first key
_HIGHS = _LOWS + 4 * PANEL  # and the one after its last
_PEAKS = _HIGHS + 4 * PANEL
_TOTALS = _PEAKS + 4 * PANEL
_POSITIONS = _TOTALS + 4 * PANEL  # of a block's keys
_VALUES = _POSITIONS + 4 * BLOCK_KEYS  # the buffers of its values


@function
def _softmax(scratch: int, count: int, lanes: int, head_dim: int, scale: float, softcap: float, paired: bool) -> None:
    """Turns a block's scores into weights in place, and rescales the sums so far to the new peak."""
    scores = scratch + _SCORES
    for lane in range(0, lanes, LANES):
        low, high = get(scratch + _LOWS, lane), get(scratch + _HIGHS, lane)
        peak = before = get(scratch + _PEAKS, lane)
        for key in range(count):
            score, position = get(scores, key * lanes + lane) * scale, get_one(scratch + _POSITIONS, key)
            if softcap:
                score = tanh(score / softcap) * softcap
            score = where_less(position, low, -math.inf, where_less(position, high, score, -math.inf))
            put(scores, key * lanes + lane, score)
            peak = where_less(peak, score, score, peak)
        fade = exp(before - peak)
        weights = get(scratch + _TOTALS, lane) * fade
        for key in range(0, count, 2):
            first = exp(get(scores, key * lanes + lane) - peak)
            second = exp(get(scores, (key + 1) * lanes + lane) - peak) if key + 1 < count else vector(0)
            weights += first + second
            if paired:
                put(scores, key // 2 * lanes + lane, pair(first, second))
            else:
                put(scores, key * lanes + lane, first)
                put(scores, (key + 1) * lanes + lane, second)
        put(scratch + _PEAKS, lane, peak)
        put(scratch + _TOTALS, lane, weights)
        for i in range(head_dim):
            put(scratch + _SUMS, i * lanes + lane, get(scratch + _SUMS, i * lanes + lane) * fade)


@function
def _block(scratch: int, count: int, lanes: int, head_dim: int, scale: float, softcap: float, paired: bool) -> None:
    """Takes in the keys that have been copied."""
    copies, scores, packing = scratch + _COPIES, scratch + _SCORES, 2 if paired else 1
    words, depth = head_dim // packing, (count + packing - 1) // packing
    multiply(scores, copies, count, words, 1, scratch + _QUERIES, words, lanes, paired, False)
    _softmax(scratch, count, lanes, head_dim, scale, softcap, paired)
    for step in range(depth):
        first = load_index(scratch + _VALUES, step * packing)
        second = load_index(scratch + _VALUES, min(step * packing + 1, count - 1))
        for i in range(0, head_dim, LANES):
            value = load(first, i, head_dim)
            put(copies, step * head_dim + i, pair(value, load(second, i, head_dim)) if paired else value)
    multiply(scratch + _SUMS, copies, head_dim, 1, head_dim, scores, depth, lanes, paired, True)


@function
def _find_sequence(cu_seqlens_q: int, sequences: int, group: int, tile: int) -> int:
    """A packed sequence's tiles are numbered from ``start * group // PANEL + sequence``, which leaves few unused."""
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        if load_index(cu_seqlens_q, middle) * group // PANEL + middle <= tile:
            low = middle
        else:
            high = middle
    return low


def attention(
    program: int, scratch: int, tiles: int, sequences: int, queries: int, kv_heads: int, group: int, head_dim: int,
    q: int, q_batch: int, q_token: int, q_head: int, k: int, k_batch: int, k_token: int, k_head: int,
    v: int, v_batch: int, v_token: int, v_head: int, out: int, cache_batches: int, cache_tokens: int, capacity: int,
    scale: float, softcap: float, left: int, right: int,
    key_counts: int, count_stride: int, first_keys: int, first_batch: int, first_token: int,
    key_mask: int, mask_stride: int, cu_seqlens_q: int, cu_seqlens_k: int,
    block_table: int, table_stride: int, cache_rows: int,
) -> None:  # fmt: skip
    """A program takes one KV head and up to ``PANEL`` of one sequence's queries times the group's heads."""
    kv_head, tile = program % kv_heads, tiles - 1 - program // kv_heads  # the last queries see the most keys
    if cu_seqlens_q:
        sequence = _find_sequence(cu_seqlens_q, sequences, group, tile)
        first_query = max(load_index(cu_seqlens_q, sequence), 0)
        tile -= first_query * group // PANEL + sequence
        queries = min(load_index(cu_seqlens_q, sequence + 1), queries) - first_query
        q = advance(q, first_query * q_token)
    else:
        sequence, tile = tile // (tiles // sequences), tile % (tiles // sequences)
        first_query = sequence * queries
        q = advance(q, sequence * q_batch)
    keys, first_token_of_cache, batch = capacity, 0, load_index(cache_rows, sequence) if cache_rows else sequence
    if cu_seqlens_k:
        keys = load_index(cu_seqlens_k, sequence + 1) - load_index(cu_seqlens_k, sequence)
        first_token_of_cache, batch = 0 if block_table else load_index(cu_seqlens_k, sequence), 0
    if key_counts:
        keys = load_index(key_counts, sequence * count_stride)
    keys = max(min(keys, capacity), 0)
    paired = is_paired(q, head_dim)
    words, copies = head_dim // 2 if paired else head_dim, scratch + _COPIES

    for first in range(max(tile * PANEL, 0), min(tile * PANEL + PANEL, queries * group), TILE_LANES):
        rows = min(queries * group - first, TILE_LANES)
        lanes, start, stop = lanes_for(rows), keys, 0
        for lane in range(rows):
            query, head = (first + lane) // group, (first + lane) % group
            copy_words(
                copies + 4 * lane * words,
                advance(q, query * q_token + (kv_head * group + head) * q_head),
                words,
                paired,
            )
            own = keys - queries + query
            low, high = 0 if left < 0 else max(own - left, 0), keys if right < 0 else min(own + right + 1, keys)
            if first_keys:
                low = max(low, load_index(first_keys, sequence * first_batch + query * first_token))
            put_one(scratch + _LOWS, lane, low)
            put_one(scratch + _HIGHS, lane, high)
            start, stop = min(start, low), max(stop, high)
        for lane in range(rows, lanes):
            put_one(scratch + _HIGHS, lane, -1)
        turn(scratch + _QUERIES, lanes, copies, words, lanes, words)
        for i in range(0, lanes, LANES):
            put(scratch + _PEAKS, i, -3e38)
            put(scratch + _TOTALS, i, 0)
        for i in range(0, head_dim * lanes, LANES):
            put(scratch + _SUMS, i, 0)

        count, page, token = (
            0,
            start // cache_tokens,
            start % cache_tokens if block_table else first_token_of_cache + start,
        )
        for key in range(start, stop):
            if not key_mask or load_flag(key_mask, sequence * mask_stride + key):
                if block_table:
                    batch = load_index(block_table, sequence * table_stride + page)
                row, place = max(min(batch, cache_batches - 1), 0), max(min(token, cache_tokens - 1), 0)
                value = advance(v, row * v_batch + place * v_token + kv_head * v_head)
                source = advance(k, row * k_batch + place * k_token + kv_head * k_head)
                for line in range(0, 4 * words, 64):
                    prefetch(value + line)
                    prefetch(advance(source, 16 * k_token) + line)
                copy_words(copies + 4 * count * words, source, words, paired)
                store_index(scratch + _VALUES, count, value)
                put_one(scratch + _POSITIONS, count, key)
                count += 1
            if count == BLOCK_KEYS or (count and key == stop - 1):
                _block(scratch, count, lanes, head_dim, scale, softcap, paired)
                count = 0
            token += 1
            if block_table and token == cache_tokens:
                page, token = page + 1, 0

        turn(copies, MAX_HEAD_DIM, scratch + _SUMS, lanes, head_dim, lanes)
        for lane in range(rows):
            query, head = (first + lane) // group, (first + lane) % group
            weights = get_one(scratch + _TOTALS, lane)
            at = (((first_query + query) * kv_heads + kv_head) * group + head) * head_dim
            for i in range(0, head_dim, LANES):  # a query that sees no key gives zeros
                store(
                    out, at + i, at + head_dim, get(copies, lane * MAX_HEAD_DIM + i) / weights if weights else vector(0)
                )

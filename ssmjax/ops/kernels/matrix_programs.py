"""The matrix recurrence's four kernels. In a chunk that state S enters, with G the running sum of its log decays:

    scores[i, j]   = sum over channels of query[i] key[j] exp(G[i] - G[j])       for j <= i
    overlaps[i, j] = the same of erase[i]                                        for j < i
    written = (I + overlaps)^-1 (value - (erase exp(G)) S)
    output  = (query exp(G)) S + scores written
    S'      = exp(G[last]) S + (key exp(G[last] - G))^T written

Only the two kernels that carry S and its gradient go through the chunks in order. Sequences are
[token, head, column], with the rows of the batch end to end, and `to_x` is the gradient by x. Every exponent that
counts is at most 0, so nothing overflows.

`disable_licm` makes a loop work out its addresses again in each turn, where keeping them would spill registers.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Sizes:
    groups: int
    heads: int
    key_size: int
    value_size: int
    by_channel: bool
    chunk: int
    chunks: int  # in each row
    levels: int  # the chunk's logarithm
    whole_key: int  # the power of two that holds a key
    key_block: int
    value_block: int
    exact: str  # how to multiply float32
    is_amd: bool


@triton.jit
def weigh_pairs(
    queries: tl.tensor,
    keys: tl.tensor,
    erases: tl.tensor,
    totals: tl.tensor,
    texts: tl.tensor,
    all_scores: tl.tensor,
    inverses: tl.tensor,
    decayed_queries: tl.tensor,
    decayed_keys: tl.tensor,
    decayed_erases: tl.tensor,
    sizes: tl.constexpr,
) -> None:
    """The scores and (I + overlaps)^-1 of one chunk and head.

    A head's decay is left out of the scores, so that a group shares them. A decay for each channel is not, and is also
    multiplied into the queries, keys and erases that meet the state.
    """
    kind: tl.constexpr = keys.dtype.element_ty
    members: tl.constexpr = sizes.heads // sizes.groups
    first = tl.program_id(0) * sizes.chunk
    head = tl.program_id(1) * (members if erases is None else 1)  # with nothing to invert, one head serves its group
    group = head // members
    places = tl.arange(0, sizes.chunk)
    tokens = first + places
    scores = tl.zeros((sizes.chunk, sizes.chunk), tl.float32)
    overlaps = tl.zeros((sizes.chunk, sizes.chunk), tl.float32)
    for start in tl.range(0, sizes.key_size, sizes.key_block, disable_licm=True):
        channels = start + tl.arange(0, sizes.key_block)
        query = _load(queries, tokens, group, sizes.groups, channels, sizes.key_size)
        key = _load(keys, tokens, group, sizes.groups, channels, sizes.key_size)
        if erases is not None:
            erase = _load(erases, tokens, head, sizes.heads, channels, sizes.key_size)
        if sizes.by_channel:
            entering, leaving, _ = _shares(totals, texts, first, head, channels, sizes)
            _store(decayed_queries, tokens, head, sizes.heads, channels, sizes.key_size, query * entering)
            _store(decayed_keys, tokens, head, sizes.heads, channels, sizes.key_size, key * leaving)
            if erases is not None:
                _store(decayed_erases, tokens, head, sizes.heads, channels, sizes.key_size, erase * entering)
            own = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1)
            scores += tl.where(places[:, None] == places[None, :], own[:, None], 0.0)
            for level in tl.range(sizes.levels, disable_licm=True):
                pairs, halves = _level(totals, texts, first, head, channels, level, sizes)
                earlier = tl.trans(key * halves)
                scores += tl.where(pairs, _dot(query * halves, earlier, kind, sizes), 0.0)
                if erases is not None:
                    overlaps += tl.where(pairs, _dot(erase * halves, earlier, kind, sizes), 0.0)
        else:
            scores += _dot(query, tl.trans(key), kind, sizes)
            if erases is not None:
                overlaps += _dot(erase, tl.trans(key), kind, sizes)
    if head % members == 0:
        _store(all_scores, tokens, group, sizes.groups, places, sizes.chunk, scores)
    if erases is not None:
        if not sizes.by_channel:
            overlaps *= _head_decays(totals, texts, first, head, sizes)
        _store(inverses, tokens, head, sizes.heads, places, sizes.chunk, _invert(overlaps, sizes))


@triton.jit
def carry_state(
    queries: tl.tensor,
    keys: tl.tensor,
    erases: tl.tensor,
    totals: tl.tensor,
    texts: tl.tensor,
    all_scores: tl.tensor,
    inverses: tl.tensor,
    values: tl.tensor,
    initial: tl.tensor,
    outputs: tl.tensor,
    final: tl.tensor,
    states: tl.tensor,
    all_written: tl.tensor,
    sizes: tl.constexpr,
) -> None:
    """Some columns of one head's state, through a row. The last two results are for the gradient, and may be None."""
    kind: tl.constexpr = keys.dtype.element_ty
    row, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    group = head // (sizes.heads // sizes.groups)
    places, channels = tl.arange(0, sizes.chunk), tl.arange(0, sizes.whole_key)
    columns = tl.program_id(1) * sizes.value_block + tl.arange(0, sizes.value_block)
    state = _load_state(initial, row, head, channels, columns, sizes)
    for number in tl.range(sizes.chunks, disable_licm=True):
        chunk = row * sizes.chunks + number
        tokens = chunk * sizes.chunk + places
        if states is not None:
            _store_state(states, chunk, head, channels, columns, sizes, state)
        entering, leaving, passing = _shares(totals, texts, chunk * sizes.chunk, head, channels, sizes)
        written = _load(values, tokens, head, sizes.heads, columns, sizes.value_size)
        if erases is not None:
            erase = _load(erases, tokens, head, sizes.heads, channels, sizes.key_size)
            inverse = _load(inverses, tokens, head, sizes.heads, places, sizes.chunk)
            written = _dot(inverse, written - _read(erase, entering, state, sizes), kind, sizes)
            if all_written is not None:
                _store(all_written, tokens, head, sizes.heads, columns, sizes.value_size, written)
        query = _load(queries, tokens, group, sizes.groups, channels, sizes.key_size)
        scores = _scores(all_scores, totals, texts, chunk * sizes.chunk, head, sizes)
        output = _read(query, entering, state, sizes) + _dot(scores, written, kind, sizes)
        _store(outputs, tokens, head, sizes.heads, columns, sizes.value_size, output)
        key = _load(keys, tokens, group, sizes.groups, channels, sizes.key_size)
        state = passing[:, None] * state + _write(key, leaving, written, sizes)
    _store_state(final, row, head, channels, columns, sizes, state)


@triton.jit
def carry_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    erases: tl.tensor,
    totals: tl.tensor,
    texts: tl.tensor,
    all_scores: tl.tensor,
    inverses: tl.tensor,
    to_outputs: tl.tensor,
    to_final: tl.tensor,
    to_values: tl.tensor,
    to_initial: tl.tensor,
    to_states: tl.tensor,
    sizes: tl.constexpr,
) -> None:
    """`carry_state` backward. `to_states` is by the state that leaves each chunk."""
    kind: tl.constexpr = keys.dtype.element_ty
    row, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    group = head // (sizes.heads // sizes.groups)
    places, channels = tl.arange(0, sizes.chunk), tl.arange(0, sizes.whole_key)
    columns = tl.program_id(1) * sizes.value_block + tl.arange(0, sizes.value_block)
    to_state = _load_state(to_final, row, head, channels, columns, sizes)
    for number in tl.range(sizes.chunks, disable_licm=True):
        chunk = (row + 1) * sizes.chunks - 1 - number
        tokens = chunk * sizes.chunk + places
        _store_state(to_states, chunk, head, channels, columns, sizes, to_state)
        entering, leaving, passing = _shares(totals, texts, chunk * sizes.chunk, head, channels, sizes)
        key = _load(keys, tokens, group, sizes.groups, channels, sizes.key_size)
        to_value = _read(key, leaving, to_state, sizes)
        to_output = _load(to_outputs, tokens, head, sizes.heads, columns, sizes.value_size)
        scores = _scores(all_scores, totals, texts, chunk * sizes.chunk, head, sizes)
        to_value += _dot(tl.trans(scores), to_output, kind, sizes)
        query = _load(queries, tokens, group, sizes.groups, channels, sizes.key_size)
        to_state = passing[:, None] * to_state + _write(query, entering, to_output, sizes)
        if erases is not None:
            inverse = _load(inverses, tokens, head, sizes.heads, places, sizes.chunk)
            to_value = _dot(tl.trans(inverse), to_value, kind, sizes)
            erase = _load(erases, tokens, head, sizes.heads, channels, sizes.key_size)
            to_state -= _write(erase, entering, to_value, sizes)
        _store(to_values, tokens, head, sizes.heads, columns, sizes.value_size, to_value)
    _store_state(to_initial, row, head, channels, columns, sizes, to_state)


@triton.jit
def gather_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    erases: tl.tensor,
    totals: tl.tensor,
    texts: tl.tensor,
    all_written: tl.tensor,
    states: tl.tensor,
    to_outputs: tl.tensor,
    to_values: tl.tensor,
    to_states: tl.tensor,
    to_queries: tl.tensor,
    to_keys: tl.tensor,
    to_erases: tl.tensor,
    to_totals: tl.tensor,
    sizes: tl.constexpr,
) -> None:
    """The other gradients, for some channels of one chunk and group. A head's decay gets these channels' share."""
    kind: tl.constexpr = keys.dtype.element_ty
    members: tl.constexpr = sizes.heads // sizes.groups
    chunk, group = tl.program_id(0), tl.program_id(1)
    places = tl.arange(0, sizes.chunk)
    first, is_last = chunk * sizes.chunk, places[:, None] == sizes.chunk - 1
    tokens = first + places
    channels = tl.program_id(2) * sizes.key_block + tl.arange(0, sizes.key_block)
    group_to_query = tl.zeros((sizes.chunk, sizes.key_block), tl.float32)
    group_to_key = tl.zeros((sizes.chunk, sizes.key_block), tl.float32)
    for member in tl.range(members, disable_licm=True):
        head = group * members + member

        # By the scores and the overlaps.
        to_scores = tl.zeros((sizes.chunk, sizes.chunk), tl.float32)
        to_overlaps = tl.zeros((sizes.chunk, sizes.chunk), tl.float32)
        for start in tl.range(0, sizes.value_size, sizes.value_block, disable_licm=True):
            columns = start + tl.arange(0, sizes.value_block)
            written = tl.trans(_load(all_written, tokens, head, sizes.heads, columns, sizes.value_size))
            to_output = _load(to_outputs, tokens, head, sizes.heads, columns, sizes.value_size)
            to_scores += _dot(to_output, written, kind, sizes)
            if erases is not None:
                to_value = _load(to_values, tokens, head, sizes.heads, columns, sizes.value_size)
                to_overlaps -= _dot(to_value, written, kind, sizes)
        own = tl.sum(tl.where(places[:, None] == places[None, :], to_scores, 0.0), 1)[:, None]

        # From those to the pairs of tokens.
        to_query = tl.zeros((sizes.chunk, sizes.key_block), tl.float32)
        to_key = tl.zeros((sizes.chunk, sizes.key_block), tl.float32)
        to_erase = tl.zeros((sizes.chunk, sizes.key_block), tl.float32)
        for level in tl.range(sizes.levels if sizes.by_channel else 1, disable_licm=True):
            if sizes.by_channel:
                pairs, halves = _level(totals, texts, first, head, channels, level, sizes)
                weights = pairs.to(tl.float32)
            else:
                weights, halves = _head_decays(totals, texts, first, head, sizes), 1.0
            key = (halves * _load(keys, tokens, group, sizes.groups, channels, sizes.key_size)).to(kind)
            query = halves * _load(queries, tokens, group, sizes.groups, channels, sizes.key_size)
            pulls = (weights * to_scores).to(kind)
            to_query += halves * _dot(pulls, key, kind, sizes)
            to_key += halves * _dot(tl.trans(pulls), query, kind, sizes)
            if erases is not None:
                erase = halves * _load(erases, tokens, head, sizes.heads, channels, sizes.key_size)
                pulls = (weights * to_overlaps).to(kind)
                to_erase += halves * _dot(pulls, key, kind, sizes)
                to_key += halves * _dot(tl.trans(pulls), erase, kind, sizes)

        # Through the states.
        entering, leaving, passing = _shares(totals, texts, first, head, channels, sizes)
        to_writer = tl.zeros((sizes.chunk, sizes.key_block), tl.float32)
        to_passing = tl.zeros((sizes.key_block,), tl.float32)
        for start in tl.range(0, sizes.value_size, sizes.value_block, disable_licm=True):
            columns = start + tl.arange(0, sizes.value_block)
            state = _load_state(states, chunk, head, channels, columns, sizes)
            to_state = _load_state(to_states, chunk, head, channels, columns, sizes)
            to_passing += tl.sum(state.to(tl.float32) * to_state.to(tl.float32), 1)
            written = _load(all_written, tokens, head, sizes.heads, columns, sizes.value_size)
            to_writer += _dot(written, tl.trans(to_state), kind, sizes)
            to_output = _load(to_outputs, tokens, head, sizes.heads, columns, sizes.value_size)
            to_query += entering * _dot(to_output, tl.trans(state), kind, sizes)
            if erases is not None:
                to_value = _load(to_values, tokens, head, sizes.heads, columns, sizes.value_size)
                to_erase -= entering * _dot(to_value, tl.trans(state), kind, sizes)
        to_writer *= leaving

        # A token's own score and the last token's write hold no decay, so they stay out of `to_total`. They would
        # cancel there, and take the digits of the small terms with them.
        query = _load(queries, tokens, group, sizes.groups, channels, sizes.key_size)
        key = _load(keys, tokens, group, sizes.groups, channels, sizes.key_size)
        to_leaving = tl.where(is_last, 0.0, key * to_writer)
        to_total = tl.where(is_last, (tl.sum(to_leaving, 0) + passing * to_passing)[None, :], -to_leaving)
        to_total += query * to_query - key * to_key
        group_to_query += to_query + own * key
        group_to_key += to_key + to_writer + own * query
        if erases is not None:
            to_total += _load(erases, tokens, head, sizes.heads, channels, sizes.key_size) * to_erase
            _store(to_erases, tokens, head, sizes.heads, channels, sizes.key_size, to_erase)
        if sizes.by_channel:
            _store(to_totals, tokens, head, sizes.heads, channels, sizes.key_size, to_total)
        else:
            share = (tokens * sizes.heads + head) * tl.num_programs(2) + tl.program_id(2)
            tl.store(to_totals + share, tl.sum(to_total, 1))
    _store(to_queries, tokens, group, sizes.groups, channels, sizes.key_size, group_to_query)
    _store(to_keys, tokens, group, sizes.groups, channels, sizes.key_size, group_to_key)


@triton.jit
def _shares(
    totals: tl.tensor, texts: tl.tensor, first: tl.tensor, head: tl.tensor, channels: tl.tensor, sizes: tl.constexpr
) -> tuple:
    """What is left of the entering state at each token, of each token's write at the end, and of that state there."""
    tokens, last = first + tl.arange(0, sizes.chunk), first + sizes.chunk - 1
    if sizes.by_channel:
        total = _load(totals, tokens, head, sizes.heads, channels, sizes.key_size)
        at_end = tl.load(
            totals + (last * sizes.heads + head) * sizes.key_size + channels, channels < sizes.key_size, 0.0
        )
    else:
        total = tl.load(totals + tokens * sizes.heads + head)[:, None]
        at_end = tl.load(totals + last * sizes.heads + head + tl.arange(0, 1))
    entering, leaving, passing = tl.exp(total), tl.exp(at_end[None, :] - total), tl.exp(at_end)
    if texts is not None:
        text, last_text = tl.load(texts + tokens)[:, None], tl.load(texts + last)
        entering = tl.where(text == 0, entering, 0.0)
        leaving = tl.where(text == last_text, leaving, 0.0)
        passing = tl.where(last_text == 0, passing, 0.0)
    return entering, leaving, passing


@triton.jit
def _earlier(texts: tl.tensor, first: tl.tensor, sizes: tl.constexpr) -> tl.tensor:
    """[i, j]: whether token j comes before token i, in the same text."""
    places = tl.arange(0, sizes.chunk)
    earlier = places[None, :] < places[:, None]
    if texts is not None:
        text = tl.load(texts + first + places)
        earlier &= text[:, None] == text[None, :]
    return earlier


@triton.jit
def _head_decays(
    totals: tl.tensor, texts: tl.tensor, first: tl.tensor, head: tl.tensor, sizes: tl.constexpr
) -> tl.tensor:
    total = tl.load(totals + (first + tl.arange(0, sizes.chunk)) * sizes.heads + head)
    return tl.where(_earlier(texts, first, sizes), tl.exp(total[:, None] - total[None, :]), 0.0)


@triton.jit
def _scores(
    all_scores: tl.tensor, totals: tl.tensor, texts: tl.tensor, first: tl.tensor, head: tl.tensor, sizes: tl.constexpr
) -> tl.tensor:
    places = tl.arange(0, sizes.chunk)
    scores = _load(all_scores, first + places, head // (sizes.heads // sizes.groups), sizes.groups, places, sizes.chunk)
    if not sizes.by_channel:
        decays = tl.where(places[:, None] == places[None, :], 1.0, _head_decays(totals, texts, first, head, sizes))
        scores = (scores * decays).to(scores.dtype)
    return scores


@triton.jit
def _level(
    totals: tl.tensor,
    texts: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    level: tl.tensor,
    sizes: tl.constexpr,
) -> tuple:
    """The pairs whose places first differ in bit `level`, and each token's half of such a pair's decay.

    A boundary between two blocks lies between them, so exp(G[i] - G[j]) splits there into two factors of at most 1.
    """
    places = tl.arange(0, sizes.chunk)
    boundary = (((places >> level) | 1) << level) - 1
    total = _load(totals, first + places, head, sizes.heads, channels, sizes.key_size)
    at_boundary = _load(totals, first + boundary, head, sizes.heads, channels, sizes.key_size)
    pairs = _earlier(texts, first, sizes) & ((places[:, None] ^ places[None, :]) >> level == 1)
    return pairs, tl.exp(-tl.abs(total - at_boundary))


@triton.jit
def _invert(lower: tl.tensor, sizes: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, by merging diagonal blocks of 2, 4, 8 and so on. Unlike a series, this survives like keys."""
    places = tl.arange(0, sizes.chunk)
    apart = places[:, None] ^ places[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.range(1, sizes.levels, disable_licm=True):
        between = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= _dot(_dot(inverse, between, tl.float32, sizes), inverse, tl.float32, sizes)
    return inverse


@triton.jit
def _read(reader: tl.tensor, shares: tl.tensor, state: tl.tensor, sizes: tl.constexpr) -> tl.tensor:
    """(reader * shares) state. The shares of channels are in `reader` already."""
    found = _dot(reader, state, reader.dtype, sizes)
    return found if sizes.by_channel else shares * found


@triton.jit
def _write(writer: tl.tensor, shares: tl.tensor, written: tl.tensor, sizes: tl.constexpr) -> tl.tensor:
    """(writer * shares)^T written, likewise."""
    return _dot(tl.trans(writer), written if sizes.by_channel else written * shares, writer.dtype, sizes)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, kind: tl.constexpr, sizes: tl.constexpr) -> tl.tensor:
    if kind == tl.float32:
        product = tl.dot(left.to(kind), right.to(kind), input_precision=sizes.exact)
        if sizes.is_amd:
            # An empty instruction that needs the result. The compiler would otherwise hold the operands of several
            # products at once, and in float32 those outgrow the registers.
            product = tl.inline_asm_elementwise("", "=v,0", [product], tl.float32, is_pure=False, pack=1)
    else:
        product = tl.dot(left.to(kind), right.to(kind))
    return product


@triton.jit
def _load(
    array: tl.tensor, tokens: tl.tensor, head: tl.tensor, heads: tl.constexpr, columns: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    return tl.load(array + (tokens[:, None] * heads + head) * size + columns[None, :], columns[None, :] < size, 0.0)


@triton.jit
def _store(
    array: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    columns: tl.tensor,
    size: tl.constexpr,
    block: tl.tensor,
) -> None:
    places = (tokens[:, None] * heads + head) * size + columns[None, :]
    tl.store(array + places, block.to(array.dtype.element_ty), columns[None, :] < size)


@triton.jit
def _state_places(
    number: tl.tensor, head: tl.tensor, channels: tl.tensor, columns: tl.tensor, sizes: tl.constexpr
) -> tuple:
    places = ((number * sizes.heads + head) * sizes.key_size + channels[:, None]) * sizes.value_size + columns[None, :]
    return places, (channels[:, None] < sizes.key_size) & (columns[None, :] < sizes.value_size)


@triton.jit
def _load_state(
    array: tl.tensor, number: tl.tensor, head: tl.tensor, channels: tl.tensor, columns: tl.tensor, sizes: tl.constexpr
) -> tl.tensor:
    places, inside = _state_places(number, head, channels, columns, sizes)
    return tl.load(array + places, inside, 0.0)


@triton.jit
def _store_state(
    array: tl.tensor,
    number: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    columns: tl.tensor,
    sizes: tl.constexpr,
    state: tl.tensor,
) -> None:
    places, inside = _state_places(number, head, channels, columns, sizes)
    tl.store(array + places, state.to(array.dtype.element_ty), inside)

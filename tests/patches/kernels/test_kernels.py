"""Test each Triton kernel against its reference: in BF16 on a card, or in fp32 under Triton's interpreter."""

from itertools import product

import pytest
import torch
import triton
import triton.language as tl

from rigserve.patches.attention.spans import cut_spans
from rigserve.patches.kernels import numerics, portable, reference
from rigserve.patches.kernels.attention import fp4, rows
from rigserve.patches.kernels.attention.sparse import Tiling, choose_tiling
from rigserve.patches.kernels.formats import PAGE, Norm, Span, Tokens
from rigserve.patches.kernels.offline import ARCHITECTURES
from rigserve.placement.launch.settings import INDEX_LOGITS_MIB
from tests.patches.batches import (
    CACHES,
    DTYPE,
    TOLERANCE,
    attention_queries,
    error,
    index_cache,
    latent_cache,
    needs_gpu,
    on_a_card,
    ragged,
    rope,
    selection,
)

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]


@triton.jit
def _encode_e4m3(values, codes, count: tl.constexpr):
    """Encode fp32 `values` [count] to int8 `codes` [count], in one program."""
    at = tl.arange(0, count)
    tl.store(codes + at, numerics.encode_e4m3(tl.load(values + at)))


@triton.jit
def _decode_e4m3(pairs, decoded, count: tl.constexpr):
    """Decode int16 `pairs` [count / 2] to fp32 `decoded` [count], in one program."""
    even, odd = numerics.decode_e4m3_pairs(tl.load(pairs + tl.arange(0, count // 2)), 0)
    tl.store(decoded + tl.arange(0, count), tl.interleave(even, odd).to(tl.float32) * numerics.E4M3_OVER_FP16)


@triton.jit
def _decode_codes(words, scales, decoded, kv_cache: tl.constexpr):
    """Dequantize int32 `words` [8, 64] with fp32 `scales` [8] to `decoded` [8, 256], in one program."""
    row = tl.arange(0, 8)
    loaded = tl.load(words + row[:, None] * 64 + tl.arange(0, 64))
    values = numerics.decode_codes(loaded, tl.load(scales + row), kv_cache, decoded.dtype.element_ty)
    tl.store(decoded + row[:, None] * 256 + tl.arange(0, 256), values)


def test_e4m3_equals_torch_on_every_value_and_every_tie():
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    positive = torch.cat([exact, ties, ties * 1.0001, ties * 0.9999, torch.rand(7) * 448])
    values = torch.cat([positive, -positive])
    codes, decoded = torch.empty(1024, dtype=torch.int8), torch.empty(1024)
    _encode_e4m3[(1,)](values, codes, 1024)
    _decode_e4m3[(1,)](codes.view(torch.int16), decoded, 1024)
    want = values.to(torch.float8_e4m3fn).float()
    assert torch.equal(codes.view(torch.float8_e4m3fn).float(), want)
    assert torch.equal(decoded, want)


@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_every_code_decodes_to_the_nearest_value(kv_cache):
    codes = torch.stack([torch.arange(-128, 128).roll(row) for row in range(8)]).to(torch.int8)
    scales = torch.tensor([1.0, 0.0, 1e-30, 1e-4, 0.37, 3.0, 1e12, 1e30]).bfloat16().float()
    decoded = torch.empty(8, 256, dtype=DTYPE)
    _decode_codes[(1,)](codes.view(torch.int32), scales, decoded, kv_cache)
    exact = (codes if kv_cache == "int8" else codes.view(torch.float8_e4m3fn)).float()
    numbers = ~exact.isnan()
    assert torch.equal(decoded[numbers], (exact * scales[:, None]).to(DTYPE)[numbers])


def test_tokens_are_located_past_empty_requests_and_padding():
    starts, seq_lens = torch.tensor([0, 3, 3, 4, 304, 304]).int(), torch.tensor([10, 0, 1, 700, 0]).int()
    for kernels in (portable, reference):
        tokens = Tokens(*torch.full((2, 306), 9999, dtype=torch.int32), None)
        kernels.locate_tokens(starts, seq_lens, tokens)
        assert tokens.lengths.tolist() == [8, 9, 10, 1, *range(401, 701), 0, 0]
        assert tokens.requests.tolist() == [0, 0, 0, 2, *[3] * 300, 0, 0]


@pytest.mark.parametrize("gain", [1.0, 0.003, 3000.0])
@pytest.mark.parametrize("kv_cache", CACHES)
def test_latent_writer(kv_cache, gain):
    projected, positions = torch.randn(6, 96 + 576).to(DTYPE), torch.randint(500, (6,))
    q_norm, kv_norm = Norm(torch.rand(96).to(DTYPE), 1e-5), Norm((torch.rand(512) * gain).to(DTYPE), 1e-5)
    slots, before, table = torch.tensor([5, -1, 64, 191, 0, -1]), latent_cache(3, kv_cache), rope()
    got, want = before.clone(), before.clone()
    query = portable.write_latents(projected, positions, q_norm, kv_norm, table, got, slots, kv_cache)
    expected = reference.write_latents(projected, positions, q_norm, kv_norm, table, want, slots, kv_cache)
    assert error(query, expected) < TOLERANCE
    assert torch.equal(portable.write_latents(projected, positions, q_norm, kv_norm, table, got, None, kv_cache), query)
    written = [0, 5, 64, 191]
    assert (got != before).any(-1).flatten().nonzero().flatten().tolist() == written
    got, want = (reference.unpack_rows(cache.flatten(0, 1)[written], kv_cache) for cache in (got, want))
    assert error(got[:, :512], want[:, :512]) < 2e-3
    assert error(got[:, 512:], want[:, 512:]) < 6e-3  # The interpreter truncates to BF16 where a card rounds.


@pytest.mark.parametrize("size", [1.0, 0.003, 1e-20, 1e20])
def test_int8_rows_lose_under_one_percent_at_any_size(size):
    latent = torch.randn(50, 512) * size
    stored = rows.unpack_rows(rows.pack_rows(latent, torch.zeros(50, 64), "int8"), "int8")
    assert error(stored[:, :512], latent) < 0.01


@triton.jit
def _decode_groups(groups, scales, decoded):
    """Dequantize int64 `groups` [128] with scale codes `scales` [128] to `decoded` [128, 16], in one program."""
    at = tl.arange(0, 32)[:, None] * 4 + tl.arange(0, 4)
    values = fp4.decode_groups(tl.load(groups + at), tl.load(scales + at), decoded.dtype.element_ty)
    tl.store(decoded + tl.arange(0, 32)[:, None] * 64 + tl.arange(0, 64), values)


def test_every_nvfp4_code_decodes_exactly_under_every_scale():
    codes, scales = torch.rand(128, 16).argsort().to(torch.uint8), torch.arange(128).clamp(max=126)
    decoded, sizes = torch.empty(128, 16, dtype=DTYPE), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    _decode_groups[(1,)]((codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int64), scales, decoded)
    want = torch.cat([sizes, -sizes])[codes.long()] * scales.byte().view(torch.float8_e4m3fn).float()[:, None]
    assert torch.equal(decoded.float() * fp4.SHRINK.value, want)


@pytest.mark.parametrize("size", [3.0, 0.05, 0.003, 1e-6])
def test_with_its_gain_an_nvfp4_row_loses_the_same_at_any_size(size):
    weight = (torch.rand(512) + 0.5) * size
    inputs = torch.cat([torch.randn(50, 512), torch.eye(512)[weight.argmax(), None]])
    normed = torch.nn.functional.rms_norm(inputs, (512,))
    latent = normed * weight * rows.nvfp4_gain(weight)
    stored = rows.unpack_rows(rows.pack_rows(latent, torch.zeros(51, 64), "nvfp4"), "nvfp4")[:, :512]
    assert error(stored[:50], latent[:50]) < 0.1
    assert error(stored[50], latent[50]) < 0.07  # The largest value that the norm can give.


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("index_format", ["e4m3", "int8"])
def test_index_key_writer(interleaved, index_format):
    keys, positions = torch.randn(5, 160).to(DTYPE)[:, :128], torch.randint(500, (5,))
    arguments = (keys, positions, Norm(torch.rand(128), 1e-6, torch.randn(128)), rope(interleaved))
    slots, got = torch.tensor([63, 64, -1, 7, 130]), index_cache(3)
    want, before = got.clone(), got.clone()
    portable.write_index_keys(*arguments, got, slots, index_format)
    reference.write_index_keys(*arguments, want, slots, index_format)
    assert (want != before).sum() > 480
    (got_codes, got_scales), (want_codes, want_scales) = map(reference.index_cache_views, (got, want))
    assert (got_codes != want_codes).sum() <= 2  # A value on a rounding boundary may fall either way.
    assert error(got_scales, want_scales) < 1e-6
    if index_format == "e4m3":  # Its scales are powers of two, so they must match to the byte.
        assert (got != want).sum() <= 2


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("count", "heads", "plain"), [(4, 6, 192), (4, 32, 192), (19, 3, 80), (33, 3, 192)])
def test_query_kernels(count, heads, plain, interleaved):
    positions, table = torch.randint(500, (count,)), rope(interleaved)
    queries, weight = torch.randn(count, heads, plain + 64).to(DTYPE), torch.randn(heads, plain, 512).to(DTYPE)
    if interleaved:  # As vLLM leaves a weight that it has dequantized.
        weight = weight.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    both = (kernels.absorb_queries(queries, weight, positions, table) for kernels in (portable, reference))
    assert max(map(error, *both)) < TOLERANCE
    queries, weights = torch.randn(count, heads, 128).to(DTYPE), torch.randn(count, 128 + heads).to(DTYPE)[:, 128:]
    for index_format in ("e4m3", "int8"):
        got, want = (
            each.index_queries(queries, weights, positions, table, index_format) for each in (portable, reference)
        )
        assert got[0].dtype == want[0].dtype
        assert (got[0] != want[0]).sum() <= 2
        assert error(got[1], want[1]) < 1e-6


def check_logits(cache, tokens, span, heads, top_k, index_format="e4m3", size=1.0):
    count = len(tokens.lengths)
    queries, weights = reference.index_queries(
        torch.randn(count, heads, 128) * size,
        torch.randn(count, heads),
        torch.zeros(count).long(),
        rope(),
        index_format,
    )
    got, want = (
        kernels.index_logits(queries, weights, cache, tokens, span, top_k) for kernels in (portable, reference)
    )
    lengths = tokens.lengths[span.start : span.stop, None]
    defined = (torch.arange(span.keys) < lengths) & (lengths > top_k)
    assert defined.any()
    again = portable.index_logits(queries, weights, cache, tokens, span, top_k)
    assert torch.equal(got[:, : span.keys][defined], again[:, : span.keys][defined])
    assert error(got[:, : span.keys][defined], want[defined]) < 1e-5


@pytest.mark.parametrize("heads", [4, 32])
@pytest.mark.parametrize(
    ("queries", "seq_lens", "span"),
    [
        ([3, 3, 3], [700, 20, 129], Span(0, 12, 3, 4096)),
        ([2, 2], [1500, 64], Span(0, 4, 2, 1500)),
        ([1, 1], [65, 300], Span(0, 5, 1, 300)),
        ([1, 10], [90, 134], Span(1, 11, 4, 134)),
        ([1, 10], [90, 37], Span(3, 11, 4, 37)),
    ],
)
@pytest.mark.parametrize("index_format", ["e4m3", on_a_card("int8")])
def test_index_logits(queries, seq_lens, span, heads, index_format):
    tokens, pages = ragged(queries, seq_lens, padding=3)
    check_logits(index_cache(pages, index_format), tokens, span, heads, 32, index_format)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_int8_logits_of_tiny_and_huge_vectors_and_of_the_largest_codes(size):
    (tokens, pages), span = ragged([3], [700]), Span(0, 3, 3, 700)
    cache = index_cache(pages, "int8", size)
    check_logits(cache, tokens, span, 32, 32, "int8", size)
    reference.index_cache_views(cache)[0].view(torch.int8).fill_(-127)
    queries = torch.tensor([-127, 127], dtype=torch.int8).repeat(3, 16)[..., None].repeat(1, 1, 128)
    got, want = (
        each.index_logits(queries, torch.ones(3, 32), cache, tokens, span, 32) for each in (portable, reference)
    )
    assert error(got[:, :690], want[:, :690]) < 1e-6


@pytest.mark.parametrize("heads", [2, 32])
@pytest.mark.parametrize(
    ("kv_cache", "tiling"),
    [
        *product(CACHES, [None, Tiling(32, 32, 1, 8), Tiling(16, 16, 5, 4)]),
        *(on_a_card("int8", tiling) for tiling in (Tiling(32, 64, 1, 4), Tiling(16, 64, 3, 4))),
    ],
)
def test_attention_on_a_ragged_batch(kv_cache, heads, tiling):
    tokens, pages = ragged([2, 1, 1], [300, 1, 40], padding=1)
    selected = selection(tokens, 96)
    selected[0, :40:2] = -1
    selected[3, 40:] = 7  # Left over from an earlier batch.
    selected[-1] = 10**6
    arguments = (*attention_queries(5, heads), latent_cache(pages, kv_cache), selected, tokens, 0.1, kv_cache)
    got, log_sums = portable.sparse_attention(*arguments, None, tiling)
    want, want_sums = reference.sparse_attention(*arguments)
    assert error(got, want) < TOLERANCE
    assert error(log_sums[:-1], want_sums[:-1]) < TOLERANCE
    assert -torch.inf < log_sums[-1].min() <= log_sums[-1].max() < -1e37
    assert not got[-1].any()


@pytest.mark.parametrize(
    ("kv_cache", "tiling"), [*product(CACHES, [Tiling(16, 16, 3, 4)]), on_a_card("int8", Tiling(32, 64, 1, 4))]
)
def test_attention_over_many_turns_uses_only_the_selected_rows(kv_cache, tiling):
    tokens, pages = ragged([1, 1], [500, 150], first_page=1)
    selected, cache = selection(tokens, 200), latent_cache(pages + 1, kv_cache)
    selected[0, 32:64] = -1
    selected[0, 100:110] = 500
    arguments = (*attention_queries(2, 4), cache, selected, tokens, 0.1, kv_cache)
    want = reference.sparse_attention(*arguments)[0]
    request, entry = ((selected >= 0) & (selected < tokens.lengths[:, None])).nonzero().T
    position, unused = selected[request, entry], torch.ones(pages + 1, PAGE, dtype=torch.bool)
    unused[tokens.pages[request, position // PAGE], position % PAGE] = False
    cache.view(torch.uint8)[unused] = 255  # NaN in every format.
    assert error(portable.sparse_attention(*arguments, None, tiling)[0], want) < TOLERANCE


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_parts_fill_most_of_one_wave(arch):
    limits = ARCHITECTURES[arch]
    slots = limits.sms * (2 if arch in ("sm_80", "sm_90") else 1)
    for tokens in (6, 12, 24):
        tiling = choose_tiling(tokens, 32, 2048, "int8", limits)
        assert 0.7 * slots < tokens * tiling.parts * 32 // tiling.heads <= slots


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("tiling", [None, on_a_card(Tiling(32, 64, 1, 4))])
def test_attention_on_tiny_and_huge_keys(size, tiling):
    tokens, pages = ragged([1], [200])
    queries, cache = attention_queries(1, 4, 1 / size), latent_cache(pages, "int8", size)
    arguments = (*queries, cache, selection(tokens, 64), tokens, 0.1, "int8")
    got = portable.sparse_attention(*arguments, None, tiling)[0]
    assert error(got, reference.sparse_attention(*arguments)[0]) < TOLERANCE


def test_the_attention_reference_is_softmax_attention():
    tokens, pages = ragged([5], [70])
    cache, (latent, rotated) = latent_cache(pages, "bf16"), attention_queries(5, 2)
    got = reference.sparse_attention(latent, rotated, cache, selection(tokens, 96), tokens, 0.1, "bf16")[0]
    keys = cache[tokens.pages[0].long()].flatten(0, 1)[:70].float()
    queries = torch.cat([latent, rotated], -1).float().transpose(0, 1)
    visible = torch.ones(5, 70, dtype=torch.bool).tril(65)
    want = torch.nn.functional.scaled_dot_product_attention(
        queries, keys[None], keys[None, :, :512], visible, scale=0.1
    )
    assert error(got, want.transpose(0, 1)) < TOLERANCE


def far_pages(content):
    """Return a cache above 4 GiB that ends in `content`, and its first page there. Untouched CPU memory is free."""
    first = (5 << 30) // content[0].nbytes
    cache = torch.empty(first + len(content), *content.shape[1:], dtype=content.dtype)
    cache[first:] = content
    return cache, first


def test_latents_above_4_gib():
    cache, first = far_pages(latent_cache(2, "int8"))
    tokens, _ = ragged([1], [100], first_page=first)
    slots, norm = tokens.pages[0, :1].long() * PAGE + 9, Norm(torch.ones(512).to(DTYPE), 1e-5)
    projected = torch.randn(1, 512 + 576).to(DTYPE)
    query = portable.write_latents(projected.roll(512, 1), slots * 0, norm, norm, rope(), cache, slots, "int8")
    stored = reference.unpack_rows(cache[slots // PAGE, 9], "int8")[:, :512]
    assert error(stored, torch.nn.functional.rms_norm(projected[:, :512].float(), (512,))) < 0.01
    arguments = (query[:, None], attention_queries(1, 1)[1], cache, selection(tokens, 128), tokens, 0.1, "int8")
    assert error(portable.sparse_attention(*arguments)[0], reference.sparse_attention(*arguments)[0]) < TOLERANCE


@pytest.mark.parametrize("index_format", ["e4m3", on_a_card("int8")])
def test_index_keys_above_4_gib(index_format):
    cache, first = far_pages(index_cache(2, index_format))
    tokens, _ = ragged([1], [100], first_page=first)
    arguments = (torch.randn(1, 128), torch.tensor([3]), Norm(torch.rand(128), 1e-6, torch.randn(128)), rope())
    want = cache[first:].clone()
    portable.write_index_keys(*arguments, cache, torch.tensor([first * PAGE + 70]))
    reference.write_index_keys(*arguments, want, torch.tensor([70]))
    assert (cache[first:] != want).sum() <= 1
    check_logits(cache, tokens, Span(0, 1, 1, 100), 4, 32, index_format)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache", CACHES)
@pytest.mark.parametrize("queries", [[1], [3], [3] * 4, [3] * 8, [600]])
def test_attention_at_real_shapes_under_a_graph(queries, kv_cache):
    tokens, pages = ragged(queries, [5000] * len(queries))
    selected = selection(tokens, 2048)
    arguments = (*attention_queries(sum(queries), 32), latent_cache(pages, kv_cache), selected, tokens, 0.06, kv_cache)
    portable.sparse_attention(*arguments)[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = portable.sparse_attention(*arguments)[0]
    for shorter_by in (0, 3500):
        tokens.lengths.sub_(shorter_by)
        selected.copy_(selection(tokens, 2048))
        graph.replay()
        assert error(got, reference.sparse_attention(*arguments)[0]) < TOLERANCE
        assert torch.equal(got, portable.sparse_attention(*arguments)[0])


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("index_format", ["e4m3", "int8"])
def test_index_logits_at_real_shapes(index_format):
    tokens, pages = ragged([3, 3, 500], [131072, 2049, 20000])
    for span in (Span(0, 6, 3, 524288), Span(6, 506, 4, 20000)):
        check_logits(index_cache(pages, index_format), tokens, span, 32, 2048, index_format)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [128, 2048])
@pytest.mark.parametrize("copies", [1, 20])
def test_vllms_top_k_needs_no_logits_for_short_rows_and_pads_them(top_k, copies):
    from vllm.v1.worker.workspace import init_workspace_manager

    from rigserve.patches.attention import indexer

    init_workspace_manager(torch.device("cuda"))
    lengths = torch.tensor([0, 1, top_k, top_k + 1, 70000] * copies).int()
    logits = torch.randn(len(lengths), 131072)
    logits[(torch.arange(131072) >= lengths[:, None]) | (lengths[:, None] <= top_k)] = torch.nan
    got, want = torch.full((2, len(lengths), top_k), 77, dtype=torch.int32)
    indexer.top_k(logits, lengths, got, 131072)
    reference.select_keys(logits, lengths, want)
    assert torch.equal(got.sort().values, want.sort().values)
    assert torch.equal(got < 0, want < 0)


@needs_gpu
@pytest.mark.gpu
def test_the_indexer_needs_little_room_for_a_chunk_at_the_longest_context():
    from vllm.v1.worker.workspace import init_workspace_manager

    from rigserve.patches.attention.indexer import top_k

    init_workspace_manager(torch.device("cuda"))
    tokens, pages = ragged([2048], [524288])
    cache, out = index_cache(pages), torch.empty(2048, 2048, dtype=torch.int32)
    queries, weights = torch.randn(2048, 32, 128).half(), torch.randn(2048, 32)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for span in cut_spans([2048], [524288], INDEX_LOGITS_MIB << 20):
        some = slice(span.start, span.stop)
        arguments = (tokens.lengths[some], out[some], span.keys)
        top_k(portable.index_logits(queries, weights, cache, tokens, span, 2048), *arguments)
    gib = (torch.cuda.max_memory_allocated() - before) / 2**30
    print(f"\nthe indexer took {gib:.3f} GiB")
    assert gib < 0.3
    assert ((out >= 0) & (out < tokens.lengths[:, None])).all()

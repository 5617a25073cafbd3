# Figures that rig owners have published restated for the fit. All are quoted; we ran none.
#
#   C  github.com/cebeuq/glm53-cmp170hx-recipe
#   D  github.com/darkmaniac7/glm53-cmp170hx-blackwell-recipe
#   S  github.com/Schaka/170hx-journey, SERVING.md
#   A  github.com/arvkmr/vllm-170hx-glm5, README.md
#   R  github.com/local-inference-lab/rtx6kpro, models/glm5.1/benchmarks
#   M  github.com/magicsmokepress/cmp-170hx-vllm, README.md
#   N  github.com/2dameneko/vllm-Qwen3.8-Flash-Next-2xCMP170HX, BENCHMARKS.md
#   E  github.com/ElectroHobo/qwen38-flash-next-w4a16-2x-cmp170hx-recipe, README.md
#   K  github.com/canoziia/vllm-cmp170hx, models/glm-5.3-flash/README.md
#   P  github.com/PixelML/GLM-5.3-Flash-CMP-170HX, results/2026-09-05-pp4-mtp3-vllm-sm80/README.md
#   Z  github.com/Zanooda/deepseek-v4.1-flash-cmp170hx, README.md, SETTINGS.md and RESULTS.md
#   W  github.com/wildoranges/deepseek-v4-flash-rtxpro6k, README.md
#
# One entry is one layout, and is left out whole. `assumed` names the settings that the source does not give, and
# `derived` a step time worked out from tokens a second. Runs of one layout that differ only in cache, context or
# utilisation are entries of one `family`, and are left out together.
#
# `differs` says why a run's engine is not comparable with ours. Such a run counts for less in the fit, and not at all
# in the summary.
#
# step_ms is without PipeSpec, and long_step_ms maps a context to it. pipespec_tok_s is one stream with PipeSpec.
# prefill maps prompt tokens to tok/s, and streams maps their number to total tok/s.
# A published range is entered as its middle. Rates for several prompts of one length are entered as all their tokens
# over all their time, which is the harmonic mean, because the tokens a step are counted over all the steps too.
# `pipespec_accepted` is the run's tokens a step with PipeSpec, where they are not the planner's own.
# Streams are rescaled from the run's `accepted` tokens a step to the planner's own, where that is known.
# Left out: runs with NCCL's LL protocol off, a locked 450 MHz clock, a pool whose split or context is
# unknown, an external drafter's steps and pools, EXL3 weights, decode rates whose tokens a step are not given, and
# speeds over a faulty link.

rigs:
  c: {cmp: 8, pcie: gen2x16, power_cap_w: 160}
  d: {bw: 2, cmp: 8, pcie: gen2x16, p2p: true}
  x4: {cmp: 10, pcie: gen2x4}
  r: {bw: 8}
  # This owner's card has slower memory than the catalogue's.
  m: {cmp: 1, gpu: {name: cmp-170hx, bandwidth_gb_s: 1493}, pcie: gen2x8, power_cap_w: 150}
  e: {cmp: 2, gpu: cmp-170hx-74sm, pcie: gen2x16, power_cap_w: 180, p2p: true}
  k: {cmp: 4, pcie: gen2x16}

layouts:
  - {name: "TP2 22,20,20,16, 160 W", source: C docs/results.md, rig: c, p2p: true, tp: 2, layers: [22, 20, 20, 16],
     mtp: 2, kv_cache: int8, utilization: 0.97, context: 524288, family: production,
     pool: 569792, prefill: {13000: 1585}, streams: {4: 132, 8: 135.5}, accepted: 2.17}
  - {name: "TP2 22,20,20,16 at 0.96", source: C docs/results.md, rig: c, p2p: true, tp: 2, layers: [22, 20, 20, 16],
     mtp: 2, kv_cache: int8, utilization: 0.96, context: 358400, max_seqs: 4, family: production, pool: 520384}
  - {name: "TP2 22,20,20,16, 240+ W", source: D docs/outcomes.md, rig: d, tp: 2, layers: [22, 20, 20, 16], mtp: 2,
     family: production, prefill: {17000: 2270, 83000: 2370}, streams: {8: 180.7}, pipespec_tok_s: 79.4}
  - {name: "TP2 21,20,20,17", source: C docs/comm.md and kvfp8/kv_capacity.py, rig: c, p2p: true, tp: 2,
     layers: [21, 20, 20, 17], mtp: 2, kv_cache: bf16, utilization: 0.96, context: 131072, max_seqs: 4,
     family: first split, pool: 170688, kv_gib: [10.46, 6.68, 6.68, 3.40], step_ms: 36.2}
  - {name: "TP2, 128K, 160 W", source: C docs/pipespec.md, rig: c, p2p: true, tp: 2, layers: [21, 20, 20, 17], mtp: 2,
     assumed: split, family: first split, pipespec_tok_s: 58.0, pipespec_accepted: 2.55}
  - {name: "TP2 21,20,20,17, no P2P", source: C docs/comm.md and kvfp8/kv_capacity.py, rig: c, tp: 2,
     layers: [21, 20, 20, 17], mtp: 2, kv_cache: bf16, utilization: 0.96, context: 131072, max_seqs: 4,
     pool: 163712, kv_gib: [10.31, 6.55, 6.55, 3.26], step_ms: 42.1}
  - {name: "TP2, no P2P, 1 draft", source: C docs/mtp.md, rig: c, tp: 2, layers: [21, 20, 20, 17], mtp: 1,
     assumed: split, step_ms: 37.0}
  - {name: "TP2, no P2P, no drafts", source: C docs/results.md, rig: c, tp: 2, layers: [21, 19, 19, 19],
     assumed: split, step_ms: 29.0, prefill: {13000: 1597}, streams: {4: 76.6}}
  - {name: "TP4 42,36, no P2P", source: C docs/comm.md, rig: c, tp: 4, layers: [42, 36], mtp: 2,
     step_ms: 74, streams: {4: 81.6}, accepted: 2.23}
  # 67.1 and 70.5 tok/s, over 2.83 and 3.07 tokens a step from carrying each workload's acceptance to a third draft.
  - {name: "TP4, custom, 3 drafts", source: C docs/mtp.md, rig: c, p2p: true, tp: 4, layers: [42, 36], mtp: 3,
     all_reduce: custom, assumed: split, derived: true, step_ms: 42.9}
  - {name: "TP8, no P2P, no drafts", source: C docs/results.md, rig: c, tp: 8, layers: [78],
     derived: true, step_ms: 34.8, prefill: {13000: 542}, streams: {4: 82.2}}
  - {name: "TP8, custom", source: C docs/comm.md, rig: c, p2p: true, tp: 8, layers: [78], mtp: 2, all_reduce: custom,
     step_ms: 152}
  - {name: "TP1 x 8, no drafts", source: C docs/what-didnt-work.md, rig: c, tp: 1,
     layers: [12, 10, 10, 10, 9, 9, 9, 9], assumed: split, streams: {4: 89.5, 8: 71}}
  # stage_ms is one three-token chunk on the first two stages (the second is given as 4.5 to 5.4).
  # 81, 82 and 65 tok/s on three prompts, over the 2.28 tokens a step of the same layout.
  - {name: "TP2 30,12,12,12,12", source: D docs/outcomes.md, rig: d, tp: 2, bw_stages: 1, layers: [30, 12, 12, 12, 12],
     mtp: 2, kv_cache: int8, utilization: 0.97, context: 524288, derived: true, pool: 817024, step_ms: 30.3,
     family: two hosts, stage_ms: [9.05, 4.95], pipespec_tok_s: 85.0,
     prefill: {17000: 3400, 27000: 3800, 64000: 4141, 83000: 4144}, streams: {8: 227.1}}
  # 9-13% slower than the layout above is with PipeSpec, at 2.77 tokens a step.
  - {name: "TP2 30,12,12,12,12, 3 drafts", source: D docs/outcomes.md, rig: d, tp: 2, bw_stages: 1,
     layers: [30, 12, 12, 12, 12], mtp: 3, family: two hosts, derived: true, step_ms: 36.6}
  # Decode with PipeSpec was 25-30% slower than at TP2. That is too weak a figure to fit to, but it is scored.
  - {name: "TP1 x 10", source: D docs/outcomes.md, rig: d, tp: 1, bw_stages: 2,
     layers: [16, 15, 6, 6, 6, 6, 6, 6, 6, 5], mtp: 2, assumed: split, pipespec_tok_s: 62.1, score_only: pipespec_tok_s,
     prefill: {64000: 4676}}

  # GLM-5 in other checkpoints, on other engines.
  - {name: "TP1 12,10x5,9,7, Gen2 x4", source: S, rig: x4, checkpoint: int4-int8, tp: 1,
     layers: [12, 10, 10, 10, 10, 10, 9, 7], derived: true, step_ms: 40.7, prefill: {204819: 2370, 923121: 1330},
     streams: {4: 73.0, 8: 103.6},
     differs: &s "The fork has other attention kernels and no custom all-reduce, and the checkpoint's format is guessed."}
  - {name: "TP1 x 8, Gen2 x4, 3 drafts", source: S, rig: x4, checkpoint: int4-int8, tp: 1,
     layers: [12, 10, 10, 10, 10, 10, 9, 7], mtp: 3, assumed: split, derived: true, step_ms: 64.2, differs: *s}
  - {name: "TP2 20,20,20,18, Gen2 x4", source: S, rig: x4, checkpoint: awq, tp: 2, layers: [20, 20, 20, 18],
     derived: true, step_ms: 46.5, prefill: {221576: 1343}, streams: {2: 41.3, 4: 67.0, 8: 77.0}, differs: *s}
  - {name: "TP1 11,10x6,7, Gen2 x4, 3 drafts", source: A, rig: x4, checkpoint: awq, tp: 1,
     layers: [11, 10, 10, 10, 10, 10, 10, 7], mtp: 3, step_ms: 67, long_step_ms: {128000: 76, 256000: 88, 1015000: 164},
     prefill: {32000: 2132, 128000: 2476, 256000: 2398, 1015000: 1707}, streams: {8: 154, 16: 203},
     differs: "vLLM 0.26 is patched with other attention kernels, an 8-bit head and a cap on the decode batch."}
  - {name: "TP8, RTX PRO 6000", source: R, rig: r, checkpoint: glm-5.1-nvfp4, p2p: true, tp: 8, bw_stages: 1,
     layers: [78], all_reduce: custom, derived: true, step_ms: 16.9, streams: {2: 92.4, 4: 164.3, 8: 251.5},
     differs: &r "The engine is built for Blackwell, with its own kernels and all-reduce, and the model is GLM-5.1."}
  - {name: "TP8, RTX PRO 6000, 3 drafts", source: R, rig: r, checkpoint: glm-5.1-nvfp4, p2p: true, tp: 8, bw_stages: 1,
     layers: [78], mtp: 3, all_reduce: custom, derived: true, step_ms: 28.6, streams: {2: 148.5, 4: 247.3},
     accepted: 2.73, differs: *r}

  # Other families. Each `checkpoint` is a preset, or a variant of one that published.py defines.
  - {name: "Qwen3-Next, one card", source: M, rig: m, checkpoint: qwen3-next-80b, tp: 1, layers: [48], family: next,
     derived: true, step_ms: 8.62, long_step_ms: {24000: 8.93}, prefill: {8900: 7375}, streams: {4: 352}}
  - {name: "Qwen3-Next, its pool", source: M, rig: m, checkpoint: qwen3-next-80b, tp: 1, layers: [48], family: next,
     max_seqs: 4, utilization: 0.75, context: 65536, pool: 242534, weights_gib: [40.9],
     differs: "vLLM 0.27 has smaller blocks, and keeps two copies of each state where ours keeps three."}
  - {name: "Flash-Next 26,22", source: N, rig: x4, checkpoint: qwen3.8-flash-next, tp: 1, layers: [26, 22], mtp: 2,
     batched_tokens: 4096, family: flash-next, prefill: {8192: 6915, 32768: 8330}}
  - {name: "Flash-Next 26,22, its pool", source: N, rig: x4, checkpoint: qwen3.8-flash-next, tp: 1, layers: [26, 22],
     mtp: 2, family: flash-next, utilization: 0.95, context: 262144, pool: 967470, weights_gib: [42.49, 42.52],
     differs: &n "The fork keeps one copy fewer of each state. The number of sequences, which sizes the sampler, is not
       given."}
  - {name: "Flash-Next 24,24", source: N, rig: x4, checkpoint: qwen3.8-flash-next, tp: 1, layers: [24, 24], mtp: 2,
     family: flash-next, utilization: 0.95, context: 262144, pool: 840019, weights_gib: [39.49, 45.53], differs: *n}
  - {name: "Flash-Next TP2", source: E, rig: e, checkpoint: qwen3.8-flash-next, tp: 2, layers: [48], mtp: 3,
     batched_tokens: 3460, utilization: 0.95, context: 262144, pool: 1489261, step_ms: 15.2,
     differs: "The fork has its own kernels, and runs the experts in parallel instead of splitting each."}
  # 62.4 and 82.2 tok/s, over 2.33 and 3.20 tokens a step.
  - {name: "GLM Flash 13,12,12,8", source: K, rig: k, checkpoint: flash-nvfp4, tp: 1, layers: [13, 12, 12, 8], mtp: 3,
     assumed: links, derived: true, step_ms: 38.1, streams: {4: 184.4, 8: 276.3}, accepted: 2.33,
     fixed_gib: 4, context: 1048576, pool: 1236992,
     differs: &k "Only a fork runs this model on these cards. It makes four groups of states where ours makes three."}
  - {name: "GLM Flash 14,12,12,7", source: P, rig: x4, checkpoint: glm-5.3-flash, tp: 1, layers: [14, 12, 12, 7],
     mtp: 3, batched_tokens: 4096, utilization: 0.9, context: 393216, pool: 1194627, differs: *k}
  - {name: "V4 PP4", source: Z, rig: x4, checkpoint: deepseek-v4-0731, tp: 1, layers: [11, 11, 11, 10], family: v4,
     derived: true, step_ms: 19.7, long_step_ms: {100000: 25.8}, prefill: {77000: 5321},
     differs: &z "Only a fork, with kernels of its own, runs this model on these cards."}
  - {name: "V4 12,12,12,7", source: Z, rig: x4, checkpoint: deepseek-v4-0731, tp: 1, layers: [12, 12, 12, 7], mtp: 5,
     family: v4, utilization: 0.85, context: 163840, pool: 1476563, differs: *z}
  - {name: "V4 TP4, RTX PRO 6000", source: W, rig: r, checkpoint: deepseek-v4-0731, tp: 4, bw_stages: 1, layers: [43],
     mtp: 5, max_seqs: 16, batched_tokens: 4096, utilization: 0.975, context: 1048576, pool: 7339750}
  - {name: "V4.1 PP8", source: Z, rig: x4, checkpoint: deepseek-v4.1-flash, tp: 1, layers: [5, 5, 5, 5, 5, 5, 5, 5],
     mtp: 5, batched_tokens: 4096, long_step_ms: {105000: 40.6}, prefill: {26208: 4486, 104881: 6066, 419430: 5328},
     differs: "The fork has its own kernels, and cuts between layers that share a cache, which vLLM refuses."}

# Kernel timings on a CMP 170HX, from C docs/kernels.md and docs/kv-cache.md.
kernels:
  head_us: 1677
  attention_chunk_ms: 8.9
  # At TP2, by the number of tokens. The routing is taken to be independent.
  experts_us: {1: 96, 2: 154, 3: 226, 4: 299}

# Figures that rig owners have published for GLM-5.2 and GLM-5.3, restated for the fit. All are quoted; we ran none.
#
#   C  github.com/cebeuq/glm53-cmp170hx-recipe
#   D  github.com/darkmaniac7/glm53-cmp170hx-blackwell-recipe
#   S  github.com/Schaka/170hx-journey, SERVING.md
#   A  github.com/arvkmr/vllm-170hx-glm5, README.md
#   R  github.com/local-inference-lab/rtx6kpro, models/glm5.1/benchmarks
#
# One entry is one layout, and is left out whole. `assumed` names the settings that the source does not give, and
# `derived` a step time worked out from tokens a second. Runs of one layout that differ only in cache, context or
# utilisation are entries of one `family`, and are left out together.
#
# step_ms is without PipeSpec. prefill maps prompt tokens to tok/s, and streams maps their number to total tok/s.
# A published range, or a figure given for each of three prompts, is entered as its middle or mean.
# Streams are rescaled from the run's `accepted` tokens a step to the planner's own, where that is known.
# Left out: runs with NCCL's LL protocol off, a locked 450 MHz clock, a pool that a flag fixed or whose split is
# unknown, an external drafter's steps and pools, and EXL3 weights.

rigs:
  c: {cmp: 8, pcie: gen2x16, power_cap_w: 160}
  d: {bw: 2, cmp: 8, pcie: gen2x16, p2p: true}
  x4: {cmp: 10, pcie: gen2x4}
  r: {bw: 8}

layouts:
  - {name: "TP2 22,20,20,16, 160 W", source: C docs/results.md, rig: c, p2p: true, tp: 2, layers: [22, 20, 20, 16],
     mtp: 2, kv_cache: int8, utilization: 0.97, context: 524288, family: production,
     pool: 569792, prefill: {13000: 1585}, streams: {4: 132, 8: 135.5}, accepted: 2.17}
  - {name: "TP2 22,20,20,16 at 0.96", source: C docs/results.md, rig: c, p2p: true, tp: 2, layers: [22, 20, 20, 16],
     mtp: 2, kv_cache: int8, utilization: 0.96, context: 358400, max_seqs: 4, family: production, pool: 520384}
  - {name: "TP2 22,20,20,16, 240+ W", source: D docs/outcomes.md, rig: d, tp: 2, layers: [22, 20, 20, 16], mtp: 2,
     family: production, prefill: {17000: 2270, 83000: 2370}, streams: {8: 185}}
  - {name: "TP2 21,20,20,17", source: C docs/comm.md and kvfp8/kv_capacity.py, rig: c, p2p: true, tp: 2,
     layers: [21, 20, 20, 17], mtp: 2, kv_cache: bf16, utilization: 0.96, context: 131072, max_seqs: 4,
     pool: 170688, kv_gib: [10.46, 6.68, 6.68, 3.40], step_ms: 36.2}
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
     mtp: 2, kv_cache: int8, utilization: 0.97, context: 524288, derived: true, pool: 817024, step_ms: 30.0,
     stage_ms: [9.05, 4.95],
     prefill: {17000: 3400, 27000: 3800, 64000: 4141, 83000: 4144}, streams: {8: 230}}
  # Decode was 25-30% slower than the layout above, but with PipeSpec, whose gain depends on the number of stages.
  # That is too weak a step time to fit to. It is scored all the same.
  - {name: "TP1 x 10", source: D docs/outcomes.md, rig: d, tp: 1, bw_stages: 2,
     layers: [16, 15, 6, 6, 6, 6, 6, 6, 6, 5], mtp: 2, assumed: split, derived: true, step_ms: 41.4,
     score_only: step_ms,
     prefill: {64000: 4676}}

  # Other checkpoints on other engines. They count for less in the fit.
  - {name: "TP1 12,10x5,9,7, Gen2 x4", source: S, rig: x4, checkpoint: int4-int8, tp: 1,
     layers: [12, 10, 10, 10, 10, 10, 9, 7], derived: true, step_ms: 40.7, prefill: {204819: 2370, 923121: 1330},
     streams: {4: 73.0, 8: 103.6}}
  - {name: "TP1 x 8, Gen2 x4, 3 drafts", source: S, rig: x4, checkpoint: int4-int8, tp: 1,
     layers: [12, 10, 10, 10, 10, 10, 9, 7], mtp: 3, assumed: split, derived: true, step_ms: 64.2}
  - {name: "TP2 20,20,20,18, Gen2 x4", source: S, rig: x4, checkpoint: awq, tp: 2, layers: [20, 20, 20, 18],
     derived: true, step_ms: 46.5, prefill: {221576: 1343}, streams: {2: 41.3, 4: 67.0, 8: 77.0}}
  - {name: "TP1 11,10x6,7, Gen2 x4, 3 drafts", source: A, rig: x4, checkpoint: awq, tp: 1,
     layers: [11, 10, 10, 10, 10, 10, 10, 7], mtp: 3, step_ms: 67,
     prefill: {32000: 2132, 128000: 2476, 256000: 2398, 1015000: 1707}, streams: {8: 154, 16: 203}}
  - {name: "TP8, RTX PRO 6000", source: R, rig: r, checkpoint: glm-5.1-nvfp4, p2p: true, tp: 8, bw_stages: 1,
     layers: [78], all_reduce: custom, derived: true, step_ms: 16.9, streams: {2: 92.4, 4: 164.3, 8: 251.5}}
  - {name: "TP8, RTX PRO 6000, 3 drafts", source: R, rig: r, checkpoint: glm-5.1-nvfp4, p2p: true, tp: 8, bw_stages: 1,
     layers: [78], mtp: 3, all_reduce: custom, derived: true, step_ms: 28.6, streams: {2: 148.5, 4: 247.3},
     accepted: 2.73}

# Kernel timings on a CMP 170HX, from C docs/kernels.md and docs/kv-cache.md.
kernels:
  head_us: 1677
  attention_chunk_ms: 8.9
  # At TP2, by the number of tokens. The routing is taken to be independent.
  experts_us: {1: 96, 2: 154, 3: 226, 4: 299}

"""Tests run these functions inside a `CpuEngine`. Each takes the engine first, or a worker if it is for `on_ranks`."""

import itertools
from collections import Counter
from copy import copy

_names = itertools.count()


def generate(engine, *requests):
    """Return each request's tokens. A request is its prompt, its sampling options, and the step at which it arrives."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    names, answers = [str(next(_names)) for _ in requests], {}
    for step in itertools.count():
        for name, (prompt, options, arrival) in zip(names, requests, strict=True):
            if arrival == step:
                options = {"temperature": 0} | options
                if grammar := options.pop("grammar", None):
                    options["structured_outputs"] = StructuredOutputsParams(**grammar)
                engine.add_request(name, {"prompt_token_ids": prompt}, SamplingParams(**options))
        if engine.engine_core.engine_core.scheduler.has_requests() or engine.has_unfinished_requests():
            answers |= {each.request_id: list(each.outputs[0].token_ids) for each in engine.step() if each.finished}
        if len(answers) == len(names):
            break
    return [answers[name] for name in names]


def stream(engine, prompt, options):
    """Return one request's tokens, as a list for each step."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sampling = SamplingParams(**options, output_kind=RequestOutputKind.DELTA)
    engine.add_request(str(next(_names)), {"prompt_token_ids": prompt}, sampling)
    steps = []
    while engine.has_unfinished_requests():
        steps += [list(each.outputs[0].token_ids) for each in engine.step()]
    return steps


def teacher_forced(engine, tokens):
    """Return the log-probability of each token but the first."""
    from vllm import SamplingParams

    engine.add_request(str(next(_names)), {"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    while not (done := [each for each in engine.step() if each.finished]):
        pass
    return [place[token].logprob for token, place in zip(tokens[1:], done[0].prompt_logprobs[1:], strict=True)]


def chunk_outcomes(engine):
    """Return the last stage's totals, which count accepted (`stood`) and rolled-back (`dropped`) chunks."""
    return Counter(engine.collective_rpc(lambda worker: worker.model_runner.activity.totals)[-1])


def warm_up(worker):
    """Warm up, and return the number of requests left behind, the number of double steps, and the logit counts seen."""
    from rigserve.patches.worker.warmup import warm_up

    runner, rows = worker.model_runner, set()
    before, sample = runner.activity.totals["stood"] + runner.activity.totals["dropped"], runner.sample

    def counted(hidden_states, batch, grammar):
        rows.add(len(batch.logits_indices))
        return sample(hidden_states, batch, grammar)

    runner.sample = counted
    warm_up(worker)
    del runner.sample
    return (
        runner.req_states.num_reqs,
        runner.activity.totals["stood"] + runner.activity.totals["dropped"] - before,
        rows,
    )


def benchmark_chunks(worker):
    """Run chunks as `bench stage` does. Return the number of requests left behind, and of tokens drafted."""
    from rigserve.bench.stage.chunks import chunk_steps

    for width in (1, 2, 4, 16):
        with chunk_steps(worker, width, 100) as run:
            run()
            run()
    return worker.model_runner.req_states.num_reqs, worker.model_runner.activity.totals["context_drafted"]


def always_speculate(engine):
    from rigserve.patches.pipespec import policy

    policy.MIN_ACCEPTANCE = 0


def metric(engine, name):
    return sum(each.value for each in engine.get_metrics() if each.name == name)


def on_ranks(engine, function):
    return engine.collective_rpc(function)


def misalign_draft_logits(worker):
    """Break PipeSpec on purpose: verify each of chunk B's draft tokens against the previous token's draft logits."""
    from rigserve.patches.pipespec import verify

    right = verify.verify_second

    def off_by_one(sampler, logits, batch, draft_logits):
        shifted = copy(draft_logits)
        shifted.values = draft_logits.values.roll(1, 1)
        return right(sampler, logits, batch, shifted)

    verify.verify_second = off_by_one


def verify_copies_against_mtp_logits(worker):
    """Break context drafts on purpose: verify them against the logits that MTP last left behind."""
    runner = worker.model_runner
    right = runner._sampler_for
    runner._sampler_for = lambda chunk: right(chunk._replace(source="mtp"))


def always_copy(engine):
    """Stay on chunks, and draft from any match, however unlikely."""
    from rigserve.patches.context import widths
    from rigserve.patches.scheduler import stream

    widths.MTP_MARGIN = stream.LEAST_CHANCE = 0
    stream.NARROW_TOKENS = 0
    stream.Stream.wants_chunks = True


def count_messages(worker):
    """From now on, count the tensors and the pickles that this rank sends to the next stage."""
    import torch
    from vllm.distributed import get_pp_group

    group, worker.sent = get_pp_group(), Counter()

    def counting(kind, send):
        def counted(*args, **kwargs):
            worker.sent[kind] += 1
            return send(*args, **kwargs)

        return counted

    torch.distributed.isend = counting("messages", torch.distributed.isend)
    group.isend_object = counting("pickles", group.isend_object)
    group.send_object = counting("pickles", group.send_object)
    worker.model_runner.model.register_forward_hook(lambda *_: worker.sent.update(["passes"]))


def messages(worker):
    return worker.sent


def _record_draft_logits(worker):
    drafter, worker.draft_logits = worker.get_draft_model(), []
    compute = drafter.compute_logits

    def recorded(*args):
        logits = compute(*args)
        worker.draft_logits.append(logits.tolist())
        return logits

    drafter.compute_logits = recorded


def _take_draft_logits(worker):
    first, worker.draft_logits = worker.draft_logits[0], []
    return first


def first_draft_logits(engine, batches):
    """Return the drafter's logits for each prompt's first draft token. Each batch of prompts must fit one step."""
    on_ranks(engine, _record_draft_logits)
    rows = []
    for prompts in batches:
        generate(engine, *((prompt, {"max_tokens": 3, "ignore_eos": True}, 0) for prompt in prompts))
        rows += on_ranks(engine, _take_draft_logits)[0]
    return rows


def keep_rejected_states(worker):
    """Break the rollback: each step then starts from the recurrent state after all of the last step's draft tokens."""
    from rigserve.patches.cpu import delta_rule

    sequences = delta_rule.sequences
    delta_rule.sequences = lambda step: (
        each._replace(accepted=len(each.slots)) if each.drafts else each for each in sequences(step)
    )


def keep_invalid_chunks(worker):
    """Break the rollback of speculative chunks: a stage then never copies a snapshot back."""
    from rigserve.patches.kernels import reference_flash

    copy_states = reference_flash.copy_states
    reference_flash.copy_states = lambda *args: args[-1] is None and copy_states(*args)


def _record_logits(worker):
    runner, worker.logits = worker.model_runner, {}

    def recorded(hidden_states, batch, grammar):
        rows = batch.logits_indices
        for position, logits in zip(
            batch.positions[rows], runner.model.compute_logits(hidden_states[rows]), strict=True
        ):
            worker.logits[int(position)] = logits.tolist()
        return type(runner).sample(runner, hidden_states, batch, grammar)

    runner.sample = recorded


def _take_logits(worker):
    del worker.model_runner.sample
    return worker.logits


def answer_with_logits(engine, prompt, count):
    """Return a lone request's greedy tokens, and the logits from which each was chosen.

    Asking for log-probabilities would pause PipeSpec, so the last stage records them as it samples.
    """
    on_ranks(engine, _record_logits)
    [answer] = generate(engine, (prompt, {"max_tokens": count, "ignore_eos": True}, 0))
    logits = on_ranks(engine, _take_logits)[-1]
    return answer, [logits[len(prompt) - 1 + place] for place in range(count)]


def empty_prefix_cache(engine):
    """Evict every prefix from the cards, and leave the host cache as it is."""
    assert engine.reset_prefix_cache()


def finish_transfers(engine):
    """Step until every page has reached the host cache or the disk."""
    core = engine.engine_core.engine_core
    while core.scheduler.has_requests() or core.batch_queue:
        engine.step()


def _record_drafter_inputs(worker):
    if drafter := worker.get_draft_model():
        combine, worker.drafter_inputs = drafter.combine_hidden_states, []
        drafter.combine_hidden_states = lambda inputs: worker.drafter_inputs.append(inputs.tolist()) or combine(inputs)


def _take_drafter_inputs(worker):
    if drafter := worker.get_draft_model():
        del drafter.combine_hidden_states
        return worker.drafter_inputs[0], drafter.model.embed_tokens.weight.tolist()
    return None


def drafter_inputs(engine, prompt):
    """Return the hidden states that a DFlash drafter is given for a short prompt, and the embedding that it uses."""
    on_ranks(engine, _record_drafter_inputs)
    generate(engine, (prompt, {"max_tokens": 2}, 0))
    return on_ranks(engine, _take_drafter_inputs)[-1]


def script_copies(engine, *texts):
    """Stay on chunks, and draft from the one of `texts` that begins as the request does, position by position."""
    import numpy as np

    from rigserve.patches.context.drafter import HORIZON, ContextDrafter, Match

    def draft(drafter, match, skip, count):
        (text,) = (each for each in texts if each[:8] == drafter.index.tokens[:8].tolist())
        return [*text[drafter.index.length + skip :], *[0] * count][:count]

    always_copy(engine)
    ContextDrafter.draft, ContextDrafter.survival = draft, lambda *args: np.ones(HORIZON)
    ContextDrafter.look_up = lambda drafter: Match(drafter.index.length - 1, 1, resumes=False)

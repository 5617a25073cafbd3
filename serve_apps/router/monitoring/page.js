// Draws the status page from status.json, and refreshes it every two seconds.
"use strict";

const PERIOD_MS = 2000;
const WARM_C = 75, HOT_C = 85;
const [notice, login, models] = ["notice", "login", "models"].map((id) => document.getElementById(id));
const REASONS = {
  restart: "It waits for a replica to come back.",
  key_running: "Its key is at its limit of running requests.",
  key_rate: "Its key is over its tokens per minute.",
  no_answer: "No replica has answered the router lately.",
  power: "The rig is near its power limit.",
  sequences: "Every sequence is in use.",
  kv_cache: "The KV cache has no room for its prompt.",
  shared_prefix: "Another request is still computing its prefix.",
  home_replica: "It waits for the replica that has its conversation cached.",
  turn: "The free room is kept for a request that goes first.",
};
let previous = null, timer = 0;

// Strings become text nodes, so no name is ever read as markup.
function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(...children.filter((child) => child !== null));
  return element;
}

const known = (value) => Number.isFinite(value);
const percent = (share) => (known(share) ? `${Math.round(100 * share)}%` : "–");
const whole = (value) => (known(value) ? Math.round(value).toLocaleString("en") : "–");
const rate = (now, before, seconds) => (known(now) && known(before) ? (now - before) / seconds : NaN);
const row = (classes, label, ...values) => make("div", `row ${classes}`, make("span", "soft", label), ...values);

const cells = (tag, ...values) => make("tr", "", ...values.map((value) => make(tag, "", value)));
const table = (classes, headings, rows) => (rows.length
  ? make("div", `scroll ${classes}`, make("table", "", cells("th", ...headings), ...rows.map((each) => cells("td", ...each))))
  : null);

function gauge(label, share, text = percent(share)) {
  const fill = make("div", "");
  fill.style.width = `${known(share) ? 100 * Math.min(share, 1) : 0}%`;
  return make("div", "gauge", row("", label, text), make("div", "bar", fill));
}

function drawCard(card) {
  const degrees = card.temperature_celsius;
  if (!known(degrees)) return row("card", `GPU ${card.index}`, make("span", "soft", "no reading"));
  const heat = degrees >= HOT_C ? "hot" : degrees >= WARM_C ? "warm" : "";
  return row("card", `GPU ${card.index}`, make("span", "", percent(card.utilization_ratio)),
    make("span", "", `${whole(card.power_watts)} W`), make("span", heat, `${degrees} °C`));
}

function drawStage(stage, index, first, before, seconds) {
  const load = Math.min(rate(stage.busy_s, before?.busy_s, seconds), 1);
  return make("li", "stage",
    make("div", "row", make("h4", "", `Stage ${index}`), `layers ${first}–${first + stage.layers - 1}`),
    make("p", "soft", `${stage.host} · ${stage.gpu}`),
    gauge("Load", load), ...stage.cards.map(drawCard));
}

function drawRequests(requests) {
  const phase = ({ phase: name, computed, prompt }) => (name === "prefill" ? gauge("prefill", computed / prompt) : name);
  return table("requests", ["Request", "Key", "Seconds", "Phase", "Prompt", "Cached", "Generated", "Tokens per second"],
    requests.map((each) => [each.id, each.key, whole(each.age_s), phase(each), whole(each.prompt),
      percent(each.phase === "starting" ? NaN : each.cached / each.prompt), whole(each.generated), whole(each.decode_tok_s)]));
}

function drawSpeed({ recent, predicted }) {
  return table("speed", ["Tokens per second", "Recent requests", "The plan predicts, for one alone"], [
    ["Decode", whole(recent.decode_tok_s), whole(predicted?.decode_tok_s)],
    ["Prefill", whole(recent.prefill_tok_s), whole(predicted?.prefill_tok_s)],
  ]);
}

function drawReplica(replica, seconds) {
  const before = previous?.models.flatMap((model) => model.replicas).find((each) => each.name === replica.name);
  const { tokens, pipespec_chunks: chunks } = replica;
  let first = 0;
  const stages = replica.stages.map((stage, index) => {
    first += stage.layers;
    return drawStage(stage, index, first - stage.layers, before?.stages[index], seconds);
  });
  return make("section", "panel replica",
    make("div", "title", make("h3", "", `Replica ${replica.name}`), make("span", replica.state, replica.state),
      make("span", "soft", `${whole(rate(tokens.generated, before?.tokens.generated, seconds))} tokens per second`)),
    make("div", "gauges",
      gauge("Sequences", replica.sequences / replica.max_seqs, `${replica.sequences} of ${replica.max_seqs}`),
      gauge("KV cache", replica.kv_use, `${percent(replica.kv_use)} of ${whole(replica.pool_tokens)}`),
      gauge("Prefix hits", tokens.cached / tokens.prompt),
      tokens.drafted ? gauge("Draft tokens accepted", tokens.accepted / tokens.drafted) : null,
      chunks.stood ? gauge("PipeSpec chunks accepted", chunks.stood / (chunks.stood + chunks.dropped)) : null),
    make("ol", "stages", ...stages), drawSpeed(replica.speed), drawRequests(replica.requests));
}

function drawModel(model, seconds) {
  const queue = make("section", "panel queue",
    make("div", "gauges", gauge("Queue", model.queued / model.max_queued, `${model.queued} of ${model.max_queued}`)),
    table("keys", ["Key", "Running", "Queued"], model.keys.map((key) => [key.name, key.running, key.queued])),
    table("waiting", ["Request", "Key", "Seconds", "Prompt", "Why it waits"],
      model.waiting.map((each) => [each.id, each.key, whole(each.age_s), whole(each.prompt), REASONS[each.reason]])));
  const replicas = model.replicas.map((replica) => drawReplica(replica, seconds));
  return make("article", "", make("h2", "", model.name), queue,
    ...(replicas.length ? replicas : [make("p", "panel down", "No replica is up. The model may be loading.")]));
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  try {
    const headers = /^[!-~]+$/.test(key ?? "") ? { "x-api-key": key } : {};
    const reply = await fetch("status.json", { headers, signal: AbortSignal.timeout(15000) });
    login.hidden = reply.status !== 401;
    if (reply.status === 401) {
      notice.textContent = key ? "That key is not valid." : "This page needs a key.";
      models.replaceChildren();
      return;
    }
    if (!reply.ok) throw new Error(`status ${reply.status}`);
    const now = await reply.json();
    models.replaceChildren(...now.models.map((model) => drawModel(model, now.clock_s - previous?.clock_s)));
    previous = now;
    notice.className = "";
    notice.textContent = `Updated at ${new Date().toLocaleTimeString()}`;
  } catch (error) {
    notice.className = "down";
    notice.textContent = `The router does not answer (${error.message}). These figures are old.`;
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, PERIOD_MS);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  const field = document.getElementById("key");
  sessionStorage.setItem("key", field.value.trim());
  field.value = "";
  refresh();
});
refresh();

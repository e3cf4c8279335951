// The server's models, speed and graphs, which are asked for every second.

import { dropShutoutBefore } from "./messages.js";
import { Failure, UNREACHABLE, byId, element, request } from "./server.js";

const POINTS = 61;
const PATIENCE_MS = 3000;
const EAGER_REASONS = {
  disabled: "Graphs are turned off for this kind of step.",
  mode: "The graph mode has no graphs for this kind of step.",
  unsupported_op: "The step has an operation that this device cannot record.",
  long_prefill: "The step was part of a long prompt, where a replay would save almost nothing.",
  too_many_tokens: "The step had more tokens than the largest graph holds.",
  image_too_large: "The image had more tokens than the encoder's largest graph holds.",
  retired: "The step's graph once differed from eager execution, and is no longer used.",
};

const speeds = Array(POINTS).fill(0);
const cacheShares = Array(POINTS).fill(0);
let last = null;
let listedModels = "";

const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", ...[cell].flat())));
const poll = (path, signal) => request(path, { headers: { "X-Page-Poll": "1" }, signal });

function bar(share) {
  const node = element("span", "bar");
  node.style.width = `${99 * share}%`;
  return node;
}

function plot(id, history, value, least) {
  history.shift();
  history.push(value);
  const top = Math.max(least, ...history);
  const points = history.map((one, at) => `${at},${19.5 - (19 * one) / top}`);
  byId(id).firstElementChild.setAttribute("points", points.join(" "));
}

function drawModels(cards) {
  const able = cards.filter((card) => ["generate", "transcribe"].includes(card.task));
  const shown = able.length ? able : cards;
  const listed = JSON.stringify(shown.map((card) => [card.id, card.max_model_len, card.takes_images]));
  if (listed === listedModels) return; // Redrawing would close the list under the reader's finger.
  listedModels = listed;
  const options = shown.map((card) => {
    const label = card.parent ? `${card.id} (adapter of ${card.parent})` : card.id;
    const option = new Option(label, card.id, false, card.id === byId("model").value);
    Object.assign(option.dataset, { tokens: card.max_model_len, images: card.takes_images, task: card.task });
    return option;
  });
  byId("model").replaceChildren(...options);
  byId("model").dispatchEvent(new Event("input"));
}

function drawHits(lines, asked) {
  const hits = new Map();
  for (const line of lines) {
    const [, tier, count] = line.match(/^ritorno:prefix_cache_tier_hits_total{.*tier="(\w+)"} (\S+)$/) ?? [];
    if (tier) hits.set(tier, (hits.get(tier) ?? 0) + Number(count));
  }
  const shares = [...hits].map(([tier, count]) => `${percent(count / (asked || 1))} in the ${tier} tier`);
  byId("hits").textContent = `Of ${asked} prompt tokens, the prefix cache found ${shares.join(", ")}.`;
}

async function drawMetrics() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const asked = performance.now();
  drawModels((await (await poll("v1/models", signal)).json()).data);
  dropShutoutBefore(asked);
  const lines = (await (await poll("metrics", signal)).text()).split("\n");
  const values = (name) => lines.filter((line) => line.startsWith(name)).map((line) => Number(line.split(" ").pop()));
  const now = { tokens: values("vllm:generation_tokens_total").reduce((a, b) => a + b, 0), ms: performance.now() };
  const speed = last ? (1000 * Math.max(now.tokens - last.tokens, 0)) / (now.ms - last.ms) : 0;
  const cacheShare = Math.max(...values("vllm:kv_cache_usage_perc"));
  last = now;
  byId("speed").textContent = speed.toFixed(0);
  byId("cache").textContent = percent(cacheShare);
  drawHits(lines, values("vllm:prefix_cache_queries_total").reduce((a, b) => a + b, 0));
  byId("status").textContent = "";
  byId("graphs").classList.remove("stale");
  plot("speed-chart", speeds, speed, 1);
  plot("cache-chart", cacheShares, cacheShare, 0.01);
}

function drawSilence(problem) {
  last = null;
  byId("speed").textContent = byId("cache").textContent = "–";
  byId("status").textContent = problem instanceof Failure ? problem.message : UNREACHABLE;
  byId("graphs").classList.add("stale");
  plot("speed-chart", speeds, 0, 1);
}

// The engine answers between two steps, so this may take long.
async function drawReport() {
  const path = `graphs?model=${encodeURIComponent(byId("model").value)}`;
  const report = await (await poll(path, AbortSignal.timeout(20 * PATIENCE_MS))).json();
  const allSteps = [report.steps, report.draft_steps, report.encoder_steps].filter(Boolean);
  const [replayed, total] = ["replayed", "total"].map((key) => allSteps.reduce((sum, one) => sum + one[key], 0));
  byId("summary").textContent =
    `${replayed} of ${total} steps were replayed. In the mode ${report.mode}, ${report.graphs.length} ` +
    `graphs were captured in ${(1000 * report.capture_seconds).toFixed(0)} ms.`;

  const used = report.graphs.filter((graph) => graph.replays);
  const most = Math.max(...used.map((graph) => graph.replays));
  const rows = used.map((graph) => {
    const [share, live] = [graph.replays / most, graph.live_tokens / (graph.replays * graph.size)];
    const name = `${graph.kind} ${graph.size}${graph.retired ? " (retired)" : ""}`;
    return row(name, graph.replays, percent(1 - live), [bar(share * live), bar(share * (1 - live))]);
  });
  byId("replays").replaceChildren(...rows);

  const reasons = allSteps.flatMap((steps) => Object.entries(steps.eager));
  const eager = reasons.map(([reason, count]) =>
    element("li", "", element("b", "", `${count} × ${reason}`), ` ${EAGER_REASONS[reason] ?? ""}`),
  );
  byId("eager").replaceChildren(...(eager.length ? eager : [element("li", "", "No step has run eagerly.")]));
}

async function everySecond(draw, onFailure) {
  if (!document.hidden) await draw().catch(onFailure);
  setTimeout(everySecond, 1000, draw, onFailure);
}

everySecond(drawMetrics, drawSilence);
everySecond(drawReport, () => {}); // The other poll says why the server is silent.

import { byId, element, request } from "./server.js";

const POINTS = 61;
const speeds = Array(POINTS).fill(0);
const cacheShares = Array(POINTS).fill(0);
let last = null;

const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", ...[cell].flat())));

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

async function drawMetrics() {
  const lines = (await (await request("metrics")).text()).split("\n");
  const value = (name) => Number(lines.find((line) => line.startsWith(name)).split(" ").pop());
  const now = { tokens: value("vllm:generation_tokens_total"), ms: performance.now() };
  const speed = last ? (1000 * Math.max(now.tokens - last.tokens, 0)) / (now.ms - last.ms) : 0;
  const cacheShare = value("vllm:kv_cache_usage_perc");
  last = now;
  byId("speed").textContent = speed.toFixed(0);
  byId("cache").textContent = percent(cacheShare);
  plot("speed-chart", speeds, speed, 1);
  plot("cache-chart", cacheShares, cacheShare, 0.01);
}

async function drawReport() {
  byId("model").textContent ||= (await (await request("v1/models")).json()).data[0].id;
  const report = await (await request("graphs")).json();
  const { replayed, total } = report.steps;
  byId("summary").textContent =
    `${replayed} of ${total} steps replayed. Mode ${report.mode}: ${report.graphs.length} graphs ` +
    `captured in ${(1000 * report.capture_seconds).toFixed(0)} ms.`;

  const used = report.graphs.filter((graph) => graph.replays);
  const most = Math.max(...used.map((graph) => graph.replays));
  const rows = used.map((graph) => {
    const [share, live] = [graph.replays / most, graph.live_tokens / (graph.replays * graph.size)];
    const name = `${graph.kind} ${graph.size}${graph.retired ? " (retired)" : ""}`;
    return row(name, graph.replays, percent(1 - live), [bar(share * live), bar(share * (1 - live))]);
  });
  byId("replays").replaceChildren(...rows);

  const reasons = [report.steps, report.draft_steps, report.encoder_steps].flatMap((steps) =>
    Object.entries(steps?.eager ?? {}),
  );
  const commonest = Math.max(...reasons.map(([, count]) => count));
  const eager = reasons.map(([reason, count]) => row(reason, count, bar(count / commonest)));
  byId("eager").replaceChildren(...(eager.length ? eager : [row("None")]));
}

async function everySecond(draw) {
  try {
    if (!document.hidden) await draw();
    byId("status").textContent = "";
  } catch (problem) {
    byId("status").textContent = problem.message;
  }
  setTimeout(everySecond, 1000, draw);
}

everySecond(drawMetrics);
everySecond(drawReport);

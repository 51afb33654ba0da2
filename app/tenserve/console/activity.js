// Live throughput, latency and batch sizes, from the differences between samples of the counters.

import { fetchStatistics } from "./api.js";
import { fill, h, poll, svg } from "./dom.js";
import * as format from "./format.js";
import { bars, card, empty, figure, showProblem } from "./widgets.js";

const SAMPLE_MS = 1000;
const WINDOW_SECONDS = 60;

const CHARTS = [
  { title: "Throughput", key: "rate", spell: (rate) => `${format.compact(rate)} requests/s` },
  { title: "Mean latency", key: "latency", spell: format.duration },
  { title: "Mean batch", key: "batch", spell: (rows) => `${format.compact(rows)} rows` },
];

export function activityView(model) {
  const element = h("div.stack");
  let points = [];
  let previous, stop;

  async function sample() {
    try {
      const now = counters(await fetchStatistics(model));
      if (previous && now.requests >= previous.requests) points.push(rates(previous, now));
      points = points.filter((point) => now.time - point.time <= WINDOW_SECONDS);
      previous = now;
      const charts = CHARTS.map((chart) => timeChart(chart, points, now.time));
      fill(element, totals(now), h("div.charts", charts, card("Batch sizes", histogram(now))));
    } catch (error) {
      if (error.needsKey) hide();
      showProblem(element, error, show);
    }
  }

  function show() {
    stop ??= poll(sample, SAMPLE_MS);
  }

  function hide() {
    stop?.();
    stop = undefined;
  }

  return { element, show, hide };
}

function counters({ inference_stats: { success, fail, queue }, ...statistics }) {
  return {
    time: performance.now() / 1000,
    requests: success.count,
    failures: fail.count,
    seconds: success.ns / 1e9,
    queueSeconds: queue.ns / 1e9 / (queue.count || 1),
    rows: statistics.inference_count,
    runs: statistics.execution_count,
    batches: statistics.batch_stats.map((batch) => [batch.batch_size, batch.compute_infer.count]),
  };
}

/** An idle interval has no latency or batch size: those come out as NaN. */
function rates(before, after) {
  const per = (amount, unit) => (after[amount] - before[amount]) / (after[unit] - before[unit]);
  return {
    time: after.time,
    rate: per("requests", "time"),
    latency: per("seconds", "requests"),
    batch: per("rows", "runs"),
  };
}

function totals({ requests, failures, seconds, queueSeconds, rows, runs }) {
  const latency = requests ? format.duration(seconds / requests) : "–";
  return h(
    "div.figures",
    figure("Requests", format.count(requests), "since the server started"),
    figure(
      "Failures",
      format.count(failures),
      format.percent(failures / (requests + failures || 1)),
    ),
    figure("Mean latency", latency, `${format.duration(queueSeconds)} queued`),
    figure("Mean batch", runs ? format.compact(rows / runs) : "–", format.plural(runs, "run")),
  );
}

function timeChart({ title, key, spell }, points, now) {
  const known = points.filter((point) => Number.isFinite(point[key]));
  const peak = Math.max(0, ...known.map((point) => point[key]));
  const columns = known.map(({ time, [key]: value }) => {
    const height = (100 * value) / (peak || 1);
    const x = WINDOW_SECONDS - 1 - (now - time);
    return svg("rect", { x, y: 100 - height, width: 0.75, height }, svg("title", spell(value)));
  });
  const current = points.at(-1)?.[key];
  const area = { viewBox: `0 0 ${WINDOW_SECONDS} 100`, preserveAspectRatio: "none", role: "img" };
  return card(
    [title, h("strong.current", Number.isFinite(current) ? spell(current) : "idle")],
    h("p.axis", peak ? `peak ${spell(peak)}` : "waiting for requests"),
    svg("svg.time-chart", { ...area, "aria-label": `${title} in the last minute` }, columns),
    h("p.axis", h("span", "a minute ago"), h("span", "now")),
  );
}

function histogram({ batches, runs }) {
  if (!runs) return empty("No runs yet", "Send a request from the Run tab.");
  const groups = [...Map.groupBy(batches, ([size]) => Math.ceil(Math.log2(size || 1)))];
  return bars(
    groups
      .sort(([a], [b]) => a - b)
      .map(([power, group]) => {
        const value = group.reduce((sum, [, count]) => sum + count, 0);
        const range = `${2 ** (power - 1) + 1}–${2 ** power} rows`;
        const label = power < 2 ? format.plural(2 ** power, "row") : range;
        return { label, value, text: format.plural(value, "run") };
      }),
  );
}

// Live throughput, latency and batch sizes, from the differences between samples of the counters.

import { fetchStatistics } from "./api.js";
import { fill, h, poll, svg } from "./dom.js";
import * as format from "./format.js";
import { showProblem } from "./problems.js";
import { bars, card, empty, figure } from "./widgets.js";

const SAMPLE_MS = 1000;
const WINDOW_SECONDS = 60;
// Samples further apart than this do not say when the requests between them came.
const MAX_INTERVAL_SECONDS = 4;

const CHARTS = [
  {
    title: "Throughput",
    key: "rate",
    failedKey: "failureRate",
    spell: (rate) => `${format.compact(rate)} requests/s`,
  },
  { title: "Mean latency", key: "latency", spell: format.duration },
  {
    title: "Mean batch",
    key: "batch",
    spell: (rows) => format.plural(Number(rows.toPrecision(3)), "row"),
  },
];

const clock = () => Date.now() / 1000;

export function activityView(model) {
  const [problem, body] = [h("div.problem"), h("div.stack")];
  let intervals = [];
  let last, isWatched, stops;

  /** Counters that fall belong to a server that has started again. */
  async function sample() {
    try {
      const now = counters(await fetchStatistics(model));
      const follows = isWatched && now.time - last.time <= MAX_INTERVAL_SECONDS;
      if (follows && now.requests >= last.requests) intervals.push(rates(last, now));
      [last, isWatched] = [now, Boolean(stops)];
      fill(problem);
      draw();
    } catch (error) {
      isWatched = false;
      if (!error.isTransient && !error.needsKey) showProblem(problem, error);
    }
  }

  /** Time passes on the charts whether or not samples come. */
  function draw() {
    if (!last) return;
    const now = clock();
    const isLive = isWatched && now - last.time <= MAX_INTERVAL_SECONDS;
    intervals = intervals.filter((interval) => now - interval.end <= WINDOW_SECONDS);
    const current = isLive && intervals.at(-1)?.end === last.time ? intervals.at(-1) : undefined;
    const charts = CHARTS.map((chart) => timeChart(chart, intervals, current, now));
    body.classList.toggle("stale", !isLive);
    fill(body, totals(last), h("div.charts", charts, card("Batch sizes", histogram(last))));
  }

  function show() {
    stops ??= [poll(sample, SAMPLE_MS), poll(drawIfLate, SAMPLE_MS)];
  }

  function drawIfLate() {
    if (!isWatched || clock() - last.time > MAX_INTERVAL_SECONDS) draw();
  }

  function hide() {
    for (const stop of stops ?? []) stop();
    [stops, isWatched] = [undefined, false];
  }

  return { element: h("div.stack", problem, body), show, hide };
}

function counters({ inference_stats: { success, fail, queue }, ...statistics }) {
  return {
    time: clock(),
    requests: success.count + fail.count,
    successes: success.count,
    failures: fail.count,
    seconds: success.ns / 1e9,
    queueSeconds: queue.ns / 1e9 / (queue.count || 1),
    rows: statistics.inference_count,
    runs: statistics.execution_count,
    batches: statistics.batch_stats.map((batch) => [batch.batch_size, batch.compute_infer.count]),
  };
}

/** An interval with no success has no latency or batch size: those come out as NaN. */
function rates(before, after) {
  const per = (amount, unit) => (after[amount] - before[amount]) / (after[unit] - before[unit]);
  return {
    start: before.time,
    end: after.time,
    rate: per("requests", "time"),
    failureRate: per("failures", "time"),
    latency: per("seconds", "successes"),
    batch: per("rows", "runs") || NaN,
  };
}

function totals({ requests, successes, failures, seconds, queueSeconds, rows, runs }) {
  const latency = successes ? format.duration(seconds / successes) : "–";
  return h(
    "div.figures",
    figure("Requests", format.count(requests), "since the server started"),
    figure("Failures", format.count(failures), format.percent(failures / (requests || 1))),
    figure("Mean latency", latency, successes > 0 && `${format.duration(queueSeconds)} queued`),
    figure("Mean batch", rows ? format.compact(rows / runs) : "–", format.plural(runs, "run")),
  );
}

/** `current` is the interval that has just ended, if there is one. */
function timeChart({ title, key, failedKey, spell }, intervals, current, now) {
  const known = intervals.filter((interval) => Number.isFinite(interval[key]));
  const peak = Math.max(0, ...known.map((interval) => interval[key]));
  const column = (tag, { start, end }, share, margin, label) => {
    const [x, width] = [WINDOW_SECONDS - (now - start) + margin, end - start - 2 * margin];
    const place = { x, width: Math.max(width, 0), y: 100 * (1 - share), height: 100 * share };
    return svg(tag, place, label && svg("title", label));
  };
  const columns = (tag, name, suffix = "") =>
    known
      .filter((interval) => interval[name] > 0)
      .map((each) => column(tag, each, each[name] / peak, 0.12, spell(each[name]) + suffix));
  const area = { viewBox: `0 0 ${WINDOW_SECONDS} 100`, preserveAspectRatio: "none", role: "img" };
  const drawing = svg(
    "svg.time-chart",
    { ...area, "aria-label": `${title} in the last minute` },
    intervals.map((interval) => column("rect.watched", interval, 1, -0.03)),
    columns("rect.column", key),
    failedKey && columns("rect.failed", failedKey, " failed"),
  );

  const hasFailures = intervals.some((interval) => interval.failureRate > 0);
  const quiet = hasFailures ? "no request succeeded" : "waiting for requests";
  const legend = failedKey && hasFailures && h("span.failures", "failures in red");
  return card(
    [title, h("strong.current", headline(current, key, failedKey, spell))],
    h("p.axis", h("span", peak ? `peak ${spell(peak)}` : quiet), legend),
    drawing,
    h("p.axis", h("span", "a minute ago"), h("span", "hatched: not sampled"), h("span", "now")),
  );
}

function headline(interval, key, failedKey, spell) {
  if (!interval) return "no data";
  if (!Number.isFinite(interval[key])) return interval.failureRate ? "all failing" : "idle";
  const failed = interval[failedKey] / interval[key];
  return [
    spell(interval[key]),
    failed > 0 && h("span.failures", `, ${format.percent(failed)} failing`),
  ];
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

// Runs a form's request, and shows where it stands: running, cancelled, failed or answered.

import { RequestError, send } from "./api.js";
import { fill, h, latest } from "./dom.js";
import { copyButton, saveButton } from "./files.js";
import * as format from "./format.js";
import { currentKey } from "./key.js";
import { showProblem } from "./problems.js";
import { card, empty } from "./widgets.js";

const TICK_MS = 200;
const MAX_INLINE_BODY = 4000;

/**
 * `results` and `curl` are elements for the page to place. `run(task)` calls the task with:
 *
 * - `send(url, {method, body, type, headers})`, which shows the request as a curl line, and
 *   resolves to its response;
 * - `show(...elements)`, which replaces the results, as often as a stream needs;
 * - `signal`, which aborts on Cancel, on the next run and when the page closes.
 */
export function createRunner(placeholder, cancelLabel = "Cancel") {
  const elapsed = h("span.muted", { "aria-hidden": true });
  const cancelButton = h("button", { type: "button", onclick: cancel }, cancelLabel);
  const progress = h("div.progress", { role: "status" }, h("p", "Running ", elapsed), cancelButton);
  const outdated = h("p.outdated", "The request has changed since it was sent.");
  const output = h("div.stack");
  const results = h("div.stack.results", progress, outdated, output);
  const curl = h("div");
  let hasRun, hasShown, ticker;

  const run = latest(async (signal, task) => {
    begin();
    const show = (...elements) => {
      signal.throwIfAborted();
      hasShown = true;
      fill(output, elements);
    };
    const sendShown = (url, { method = "POST", body, type = "application/json", headers } = {}) => {
      signal.throwIfAborted();
      const options = {
        method,
        body,
        headers: { ...(body && { "Content-Type": type }), ...headers },
      };
      fill(curl, curlCard(url, options));
      return send(url, { ...options, signal });
    };
    try {
      await task({ signal, send: sendShown, show });
    } catch (error) {
      if (!signal.aborted) showEnding(failure(error, () => run(task)));
    }
    if (signal.aborted) return;
    end();
    output.firstChild?.scrollIntoView({ block: "nearest" });
  });

  /** A quick run replaces the last one's results with no flash of "Running" between them. */
  function begin() {
    const started = performance.now();
    end();
    [hasRun, hasShown, outdated.hidden] = [true, false, true];
    fill(curl);
    ticker = setInterval(() => {
      if (!hasShown) fill(output);
      fill(elapsed, `${((performance.now() - started) / 1000).toFixed(1)} s`);
      if (!progress.hidden) return;
      progress.hidden = false;
      progress.scrollIntoView({ block: "nearest" });
    }, TICK_MS);
  }

  function end() {
    clearInterval(ticker);
    progress.hidden = true;
  }

  /** Says how a run ended, below whatever part of its answer has arrived. */
  function showEnding(element) {
    fill(output, hasShown && [...output.children], element);
  }

  function cancel() {
    run.abort();
    end();
    showEnding(
      card("Result", empty("Cancelled", `You stopped this run at ${format.timeOfDay()}.`)),
    );
  }

  function clear(contents = placeholder) {
    run.abort();
    end();
    [hasRun, outdated.hidden] = [false, true];
    fill(output, contents);
    fill(curl);
  }

  /** Marks the results as those of a request that the form no longer holds. */
  function outdate() {
    outdated.hidden = !hasRun;
  }

  clear();
  return { results, curl, run, clear, outdate };
}

/** A failed run is told in the past tense. Only one that lacked a key is sent again by itself. */
function failure(error, retry) {
  const body = h("div");
  if (error instanceof RequestError && !error.status) {
    fill(body, empty("No answer came", "The connection to the server failed."));
  } else {
    showProblem(body, error, error.needsKey && retry);
  }
  return card(["Result", h("span.muted.small", `failed at ${format.timeOfDay()}`)], body);
}

function curlCard(url, { method, body, headers }) {
  const isText = typeof body === "string";
  const isInline = isText && body.length <= MAX_INLINE_BODY && !body.startsWith("@");
  const fileName =
    body?.name ?? (/csv/.test(headers["Content-Type"]) ? "rows.csv" : "request.json");
  const data = isInline
    ? `-d ${format.shellQuote(body)}`
    : `--data-binary ${format.shellQuote(`@${fileName}`)}`;
  const verb = method === (body ? "POST" : "GET") ? "" : `-X ${method} `;
  const lines = [
    `curl ${verb}${format.shellQuote(new URL(url, location).href)}`,
    currentKey() && `-H "Authorization: Bearer $TENSERVE_API_KEY"`,
    ...Object.entries(headers).map((pair) => `-H ${format.shellQuote(pair.join(": "))}`),
    body && data,
  ];
  const command = lines.filter(Boolean).join(" \\\n  ");
  const save = isText && body && saveButton("Save body", fileName, () => body);
  const code = h("pre.curl", { tabindex: 0 }, command);
  return card(["The same with curl", save, copyButton(() => command)], code);
}

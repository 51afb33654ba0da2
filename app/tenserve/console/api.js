// The server's public routes. URLs are relative to the page, so it works under any base path.

import { askForKey, currentKey } from "./key.js";

const STRING_OR_UNUSUAL = /"[^"\\]*(?:\\.[^"\\]*)*"|NaN|-?Infinity|(?<![\d.])-?\d{16,}(?![\d.eE])/g;

/** JSON as the server writes it. NaN, infinity and integers too long for a double become text. */
export function parseJson(text) {
  return JSON.parse(
    text.replace(STRING_OR_UNUSUAL, (word) => (word[0] === '"' ? word : `"${word}"`)),
  );
}

async function request(path, options = {}) {
  const key = currentKey();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const started = performance.now();
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  const text = await response.text();
  const seconds = (performance.now() - started) / 1000;
  if (response.ok) return { document: parseJson(text), seconds };

  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const message = (isJson && JSON.parse(text).error) || `The server answered ${response.status}.`;
  if (response.status === 401) {
    const reason = key ? "The server did not accept that key." : "The server asks for a key.";
    if (currentKey() !== key || (await askForKey(reason))) return request(path, options);
  }
  throw Object.assign(new Error(message), { needsKey: [401, 403].includes(response.status) });
}

const read = async (path, options) => (await request(path, options)).document;

function pathOf({ name, version }) {
  return `v2/models/${encodeURIComponent(name)}/versions/${version}`;
}

export const fetchServer = () => read("v2");
export const fetchIndex = () => read("v2/repository/index", { method: "POST" });
export const fetchModel = async (entry) => ({ ...entry, ...(await read(pathOf(entry))) });
export const fetchExample = async (model) => (await read(`${pathOf(model)}/example`)).inputs;
export const fetchStatistics = async (model) =>
  (await read(`${pathOf(model)}/stats`)).model_stats[0];
export const fetchNode = (model, id, signal) => read(`${pathOf(model)}/nodes/${id}`, { signal });

export function fetchNodes(model, query, signal) {
  return read(`${pathOf(model)}/nodes?${new URLSearchParams(query)}`, { signal });
}

export const predictUrl = (model) => new URL(`${pathOf(model)}/predict`, location).href;

export async function predict(model, body, signal) {
  const { document, seconds } = await request(predictUrl(model), { method: "POST", body, signal });
  return { ...document, roundTrip: seconds };
}

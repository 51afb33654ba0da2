// The server's public routes. URLs are relative to the page, so it works under any base path.

import { membersOf, parseJson } from "./json.js";
import { currentKey, replaceRefusedKey } from "./key.js";

/** A request that was refused, or that got no answer and so has no `status`. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
    this.needsKey = status === 401 || status === 403;
    this.isTransient = status === undefined || status > 501;
  }
}

/** Awaits the network, whose failures browsers report with no useful detail. */
export function fromNetwork(promise) {
  return promise.catch((error) => {
    throw error.name === "AbortError" ? error : new RequestError("The server cannot be reached.");
  });
}

/** Sends a request with the key, and resolves to the response whatever its status. */
export async function send(url, options = {}) {
  const key = currentKey();
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...options.headers };
  const response = await fromNetwork(fetch(url, { ...options, headers }));
  return response.status === 401 && (await replaceRefusedKey(key)) ? send(url, options) : response;
}

/** The response if it is a success. Otherwise, throws the server's own explanation. */
export async function accepted(response) {
  if (response.ok) return response;
  // The routes of OpenAI and Cohere word their errors in those services' forms.
  const { error, message } = await response.json().catch(() => ({}));
  const cause = error?.message ?? error ?? message ?? `The server answered ${response.status}.`;
  throw new RequestError(cause, response.status);
}

async function readText(url, options) {
  return fromNetwork((await accepted(await send(url, options))).text());
}

const read = async (url, options) => parseJson(await readText(url, options));

export function pathOf({ name, version }) {
  return `v2/models/${encodeURIComponent(name)}/versions/${version}`;
}

export const fetchServer = () => read("v2");
export const fetchOpenApi = () => read("openapi.json");
export const fetchModel = async (entry) => ({ ...entry, ...(await read(pathOf(entry))) });
export const fetchStatistics = async (model) =>
  (await read(`${pathOf(model)}/stats`)).model_stats[0];
export const fetchNode = (model, id, signal) => read(`${pathOf(model)}/nodes/${id}`, { signal });

/** The repository's index. A ready entry also gets the `revision` of the files that it serves. */
export async function fetchIndex() {
  const index = await read("v2/repository/index", { method: "POST" });
  const { model_stats: served } = await read("v2/models/stats");
  const revisions = new Map(served.map((model) => [pathOf(model), model.revision]));
  return index.map((entry) => ({ ...entry, revision: revisions.get(pathOf(entry)) }));
}

export function fetchNodes(model, query, signal) {
  return read(`${pathOf(model)}/nodes?${new URLSearchParams(query)}`, { signal });
}

/** The JSON text of each input of an example. `sizes` maps open dimensions to sizes. */
export async function fetchExample(model, sizes, signal) {
  const query = new URLSearchParams([...sizes].map((pair) => ["dim", pair.join("=")]));
  const body = await readText(`${pathOf(model)}/example?${query}`, { signal });
  return membersOf(membersOf(body).get("inputs"));
}

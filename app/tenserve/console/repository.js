// Follows the repository's index, which also shows whether the server still answers.

import { fetchIndex, RequestError } from "./api.js";
import { poll } from "./dom.js";
import { isAskingForKey } from "./key.js";
import { retryProblems } from "./problems.js";

const POLL_MS = 2000;
const LATE_MS = 4000;

let listener;
let sent = 0;
let settled = 0;

/** From now on, `onIndex` gets each index that the server gives, and `onError` each failure. */
export function watchRepository(onIndex, onError) {
  listener = { onIndex, onError };
  const refreshIfIdle = () => sent === settled && !document.hidden && refresh();
  addEventListener("keychange", refreshIfIdle);
  document.addEventListener("visibilitychange", refreshIfIdle);
  poll(async () => (await refresh()) && retryProblems("server"), POLL_MS);
}

/**
 * Settles as a request about a model does, but only after a fresh look at the index. If another
 * model has taken the name meanwhile, the page that asked has closed before it can show the reply.
 */
export async function confirmed(request, signal) {
  const reply = await request.finally(() => signal.aborted || refresh());
  signal.throwIfAborted();
  return reply;
}

/** Resolves to whether the server answered. */
async function refresh() {
  const number = ++sent;
  const late = setInterval(() => {
    const error = new RequestError("The server is not answering.");
    if (number > settled && !isAskingForKey()) listener.onError(error);
  }, LATE_MS);
  const outcome = await fetchIndex().catch((error) => error);
  clearInterval(late);
  const hasAnswered = Array.isArray(outcome);
  if (number > settled) {
    settled = number;
    if (hasAnswered) listener.onIndex(outcome);
    else listener.onError(outcome);
  }
  return hasAnswered;
}
